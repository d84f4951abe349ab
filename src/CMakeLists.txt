# The kernels: raw pointers, no LibTorch. They are optimised whatever the build type.
add_library(ampengine_kernels OBJECT
  kernels/gemm/gemm.cpp
  kernels/gemm/guard.cpp
  kernels/gemm/nested_source.cpp
  kernels/gemm/packed_gemm.cpp
  kernels/gemm/packed_operand.cpp
  kernels/gemm/panel.cpp
  kernels/gemm/quantized.cpp
  kernels/gemm/repeated_gemm.cpp
  kernels/gemm/thin_gemm.cpp
  kernels/layers/attention.cpp
  kernels/layers/recurrent.cpp
  kernels/layers/strided_copy.cpp
  kernels/cpu/portable.cpp)
target_include_directories(ampengine_kernels PUBLIC .)
target_compile_options(ampengine_kernels PRIVATE
  -O3 "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-ffp-contract=fast;-fno-fast-math;-Werror=switch>")
ampengine_warnings(ampengine_kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512_sources kernels/cpu/avx512.cpp kernels/cpu/avx512_bf16.cpp)
  target_sources(ampengine_kernels PRIVATE kernels/cpu/avx2.cpp ${avx512_sources})
  set_source_files_properties(kernels/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${avx512_sources} PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mfma")
  set_property(SOURCE kernels/cpu/avx512_bf16.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx512bf16)
  # GCC before 12.3 warns about the inside of its own AVX-512 intrinsics.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set_property(SOURCE ${avx512_sources} APPEND PROPERTY COMPILE_OPTIONS
                 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
endif()

add_library(ampengine_logging OBJECT base/log.cpp)
target_include_directories(ampengine_logging PRIVATE . ../include)
target_link_libraries(ampengine_logging PRIVATE ampengine::spdlog)
set_target_properties(ampengine_logging PROPERTIES
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
ampengine_warnings(ampengine_logging)

# The safetensors reader and writer, without LibTorch. The sanitizer tests compile them too.
add_library(ampengine_format INTERFACE)
target_sources(ampengine_format INTERFACE io/header.cpp io/safetensors.cpp)
target_include_directories(ampengine_format INTERFACE . ../include)
target_link_libraries(ampengine_format INTERFACE ampengine::json ampengine::xxhash)

add_library(ampengine_files OBJECT base/checksum.cpp diagnostics/trace_copies.cpp io/bytes.cpp io/shards.cpp)
target_link_libraries(ampengine_files PRIVATE ampengine_format)
target_compile_options(ampengine_files PRIVATE -O3)  # the checksum is twice as fast as at -O2
ampengine_warnings(ampengine_files)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*.cpp)
list(FILTER sources EXCLUDE REGEX "^base/|/(trace_copies|bytes|header|safetensors|shards)\\.cpp")
add_library(ampengine SHARED ${sources}
  $<TARGET_OBJECTS:ampengine_files> $<TARGET_OBJECTS:ampengine_kernels> $<TARGET_OBJECTS:ampengine_logging>)
add_library(ampengine::ampengine ALIAS ampengine)
target_compile_features(ampengine PUBLIC cxx_std_20)
target_include_directories(ampengine
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE .)
target_link_libraries(ampengine PUBLIC ampengine::torch)
# at::parallel_for is inline OpenMP. The bare flag, unlike FindOpenMP's full path to a runtime, lets
# the program load LibTorch's runtime, so that there is one thread pool.
target_compile_options(ampengine PRIVATE -fopenmp)
target_link_options(ampengine PRIVATE -fopenmp)
target_compile_options(ampengine PRIVATE "$<$<CONFIG:Release>:-O2>" -fno-semantic-interposition -fno-fast-math)
# LibTorch is built with NDEBUG, and without it its headers give RecordFunction other members. A
# program's own copies of their inline functions must not stand in for the library's either.
target_compile_definitions(ampengine PRIVATE NDEBUG)
set_target_properties(ampengine PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
target_link_options(ampengine PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(ampengine PROPERTIES
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
ampengine_warnings(ampengine)

if(AMPENGINE_WITH_CUDA)
  target_sources(ampengine_kernels PRIVATE ${AMPENGINE_CUDA_SOURCES})
  target_compile_definitions(ampengine PRIVATE AMPENGINE_WITH_CUDA)
  target_include_directories(ampengine SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(ampengine PRIVATE ${AMPENGINE_CUDA_LIBRARIES})
  set_target_properties(ampengine PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
endif()

if(AMPENGINE_GLOO)
  target_compile_definitions(ampengine PRIVATE AMPENGINE_WITH_GLOO)
  # After LibTorch's folders: this one may hold another fmt.
  set_source_files_properties(distributed/gloo.cpp PROPERTIES COMPILE_OPTIONS "-idirafter${AMPENGINE_GLOO}")
endif()

if(AMPENGINE_NCCL)
  target_compile_definitions(ampengine PRIVATE AMPENGINE_WITH_NCCL)
  # Before the CUDA toolkit's folder, which may hold another nccl.h.
  set_source_files_properties(distributed/nccl.cpp PROPERTIES INCLUDE_DIRECTORIES "${AMPENGINE_NCCL}")
  target_link_libraries(ampengine PRIVATE "${AMPENGINE_TORCH}/lib/libtorch_cuda.so")
endif()

ampengine_compile_by_folder(ampengine)
