# Three kinds of evidence about the CUDA code that need no GPU. docs/kernels.md says what each shows.

# The kernels: the real .cu files as C++, on threads of the host, under the sanitizers.
add_library(emulator_blocks OBJECT emulator/blocks.cpp)
target_include_directories(emulator_blocks PRIVATE ..)
ampengine_warnings(emulator_blocks)
set_source_files_properties(${AMPENGINE_CUDA_SOURCES} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-D__CUDACC__;-D__CUDA_ARCH__=900;-Wno-unknown-pragmas")

function(add_emulated_test name sanitizers)
  add_executable(${name} ${AMPENGINE_CUDA_SOURCES} compact_kernels_test.cpp kernels_test.cpp
                         ../kernels/rows_test.cpp)
  target_compile_definitions(${name} PRIVATE AMPENGINE_TEST_EMULATED)
  target_include_directories(${name} PRIVATE .. emulator "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE emulator_blocks test_main)
  ampengine_warnings(${name})
  add_test(NAME ${name} COMMAND ${name})
  # LeakSanitizer cannot run in some containers, and the kernels allocate nothing.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
                       "ASAN_OPTIONS=detect_leaks=0;TSAN_OPTIONS=halt_on_error=1")
endfunction()
# UBSan's checks of pointers would triple the build's time, and find nothing that ASan does not.
add_emulated_test(cuda_kernels_asan
  address,alignment,bounds,float-cast-overflow,integer-divide-by-zero,shift,signed-integer-overflow)
add_emulated_test(cuda_kernels_tsan thread)

add_test(NAME gpu_run_script COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/gpu_run_test.py")

if(NOT AMPENGINE_WITH_CUDA)
  return()
endif()

# The machine code. A toolkit may lack cuobjdump; Triton, which comes with Python's torch, has one.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH toolkit)
find_program(AMPENGINE_CUOBJDUMP cuobjdump HINTS "${toolkit}" "${AMPENGINE_TORCH}/../triton/backends/nvidia/bin")
add_library(planted_faults OBJECT planted_faults.cu)
set_target_properties(planted_faults PROPERTIES CUDA_ARCHITECTURES 90-real)
add_test(NAME cuda_machine_code COMMAND_EXPAND_LISTS
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/machine_code_test.py"
                 "${AMPENGINE_CUOBJDUMP}" $<TARGET_OBJECTS:planted_faults>
                 "$<FILTER:$<TARGET_OBJECTS:ampengine_kernels>,INCLUDE,\\.cu\\.o$>"
                 "$<FILTER:$<TARGET_OBJECTS:ampengine_tests>,INCLUDE,\\.cu\\.o$>")
set_tests_properties(cuda_machine_code PROPERTIES SKIP_RETURN_CODE 77)

# The host code: the CUDA tests, with a stand-in for a GPU preloaded. It has the driver's name, so
# that LibTorch also finds it when it asks for the driver.
add_library(stand_in SHARED stand_in/cublas_lt.cpp stand_in/cuda_only_operators.cpp stand_in/device.cpp
                            stand_in/library.cpp stand_in/operators.cpp stand_in/runtime.cpp)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY stand_in)
target_include_directories(stand_in PRIVATE .. "${PROJECT_SOURCE_DIR}/src")
target_include_directories(stand_in SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(stand_in PRIVATE -O1)
# LibTorch's own CUDA kernels must be registered before the stand-in replaces them.
target_link_libraries(stand_in PRIVATE ampengine::ampengine test_kernels
                      "${AMPENGINE_TORCH}/lib/libtorch_cuda.so" "${AMPENGINE_TORCH}/lib/libc10_cuda.so")
if(AMPENGINE_NCCL)
  target_sources(stand_in PRIVATE stand_in/nccl.cpp)
  target_include_directories(stand_in SYSTEM BEFORE PRIVATE "${AMPENGINE_NCCL}")
endif()
ampengine_warnings(stand_in)
ampengine_compile_by_folder(stand_in)

set(on_stand_in "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stand_in>" AMPENGINE_REQUIRE_GPU=1)
add_test(NAME cuda_on_stand_in COMMAND ampengine_tests "--gtest_filter=*/cuda:Utilities.*/cpu")
set_property(TEST cuda_on_stand_in PROPERTY COST 200)  # the longest test starts first
set_property(TEST cuda_on_stand_in PROPERTY ENVIRONMENT LD_PRELOAD=libcuda.so.1 ${on_stand_in})
if(AMPENGINE_BUILD_EXAMPLES)
  add_test(NAME example_on_stand_in COMMAND Python3::Interpreter
           "${PROJECT_SOURCE_DIR}/tests/examples/graph_test.py" $<TARGET_FILE:gpt>)
  set_property(TEST example_on_stand_in PROPERTY ENVIRONMENT ${on_stand_in}
               "LM_LACKS=$<JOIN:$<TARGET_PROPERTY:ampengine_lm,AMPENGINE_LACKS>, >")
endif()
if(AMPENGINE_NCCL)
  add_ranks_test(cuda_ranks_on_stand_in ../distributed/ranks_test.py ampengine_tests OnGpu)
  set_property(TEST cuda_ranks_on_stand_in PROPERTY ENVIRONMENT RANKS_PRELOAD=libcuda.so.1 ${on_stand_in})
endif()
