# Chooses the LibTorch, and sets AMPENGINE_WITH_CUDA: whether our CUDA kernels are built.

ampengine_locate_torch(AMPENGINE_TORCH)
ampengine_read_torch_version("${AMPENGINE_TORCH}" AMPENGINE_TORCH_VERSION)

# The tests also compile these for the host.
set(AMPENGINE_CUDA_SOURCES "${PROJECT_SOURCE_DIR}/src/kernels/cuda/cuda_backend.cu"
                           "${PROJECT_SOURCE_DIR}/src/kernels/cuda/cuda_rows.cu")

set(AMPENGINE_CPU_ONLY OFF)
set(AMPENGINE_WITH_CUDA OFF)
if(NOT AMPENGINE_CUDA)
  set(AMPENGINE_CPU_ONLY ON)
else()
  if(EXISTS "${AMPENGINE_TORCH}/lib/libc10_cuda.so")
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      set(AMPENGINE_WITH_CUDA ON)
    endif()
  endif()
  if(NOT AMPENGINE_WITH_CUDA AND NOT AMPENGINE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "ampengine: AMPENGINE_CUDA=ON needs nvcc on the PATH and a CUDA build of "
                        "LibTorch; the LibTorch in use is ${AMPENGINE_TORCH}.")
  endif()
endif()

if(AMPENGINE_WITH_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # 90 also embeds PTX, for newer GPUs
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake 3.25.1 does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
endif()

ampengine_define_torch("${AMPENGINE_TORCH}" ${AMPENGINE_CPU_ONLY})
message(STATUS "ampengine: LibTorch ${AMPENGINE_TORCH_VERSION} at ${AMPENGINE_TORCH}")
message(STATUS "ampengine: CUDA kernels ${AMPENGINE_WITH_CUDA}")

if(AMPENGINE_WITH_CUDA)
  # The runtime is linked statically, so nvcc's version need not be the one LibTorch was built with.
  find_library(AMPENGINE_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
  set(AMPENGINE_CUDA_LIBRARIES "${AMPENGINE_TORCH}/lib/libc10_cuda.so" "${AMPENGINE_CUDART}"
                               ${CMAKE_DL_LIBS} rt pthread)

  # For tests and benchmarks that call LibTorch's CUDA half, such as its graphs, themselves.
  add_library(ampengine::torch_cuda INTERFACE IMPORTED)
  target_include_directories(ampengine::torch_cuda INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(ampengine::torch_cuda INTERFACE "${AMPENGINE_TORCH}/lib/libtorch_cuda.so"
                        ${AMPENGINE_CUDA_LIBRARIES})
endif()
