add_library(test_main OBJECT support/main.cpp support/test_data.cpp)
target_include_directories(test_main PRIVATE .)
target_compile_definitions(test_main PRIVATE "AMPENGINE_TEST_DATA=\"${CMAKE_CURRENT_SOURCE_DIR}/data\"")
target_link_libraries(test_main PUBLIC GTest::gtest)
ampengine_warnings(test_main)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(reader_test io/fuzz_reader.cpp io/reader_test.cpp)
target_include_directories(reader_test PRIVATE .)
target_compile_options(reader_test PRIVATE -O0 -g1 ${sanitizers})
target_link_options(reader_test PRIVATE ${sanitizers})
target_link_libraries(reader_test PRIVATE ampengine_format test_main)
ampengine_warnings(reader_test)
add_test(NAME safetensors_reader COMMAND reader_test)
set_tests_properties(safetensors_reader PROPERTIES ENVIRONMENT
  ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=16:quarantine_size_mb=16:hard_rss_limit_mb=256)

add_library(test_kernels OBJECT support/host_grid.cpp support/wide_vectors.cpp)
target_include_directories(test_kernels PUBLIC . ../src)
target_compile_options(test_kernels PRIVATE -O1 -Wno-psabi)  # the wide vectors never leave their file
ampengine_warnings(test_kernels)

add_executable(ampengine_tests
  amp/accumulation_test.cpp
  amp/actors_test.cpp
  amp/autocast_test.cpp
  amp/cast_policy_test.cpp
  amp/checkpoint_test.cpp
  amp/combinations_test.cpp
  amp/grad_scaler_test.cpp
  amp/long_sums_test.cpp
  amp/naive_amp_test.cpp
  amp/range_test.cpp
  amp/replay_draws_test.cpp
  amp/scripted_test.cpp
  amp/state_dict_test.cpp
  amp/stock_modules_test.cpp
  amp/stock_ops_test.cpp
  amp/widening_test.cpp
  amp/wrappers_test.cpp
  diagnostics/memory_test.cpp
  diagnostics/precision_test.cpp
  diagnostics/utilities_test.cpp
  distributed/data_parallel_files_test.cpp
  distributed/data_parallel_test.cpp
  distributed/loader_test.cpp
  distributed/model_parallel_test.cpp
  distributed/one_process_test.cpp
  distributed/sharded_files_test.cpp
  distributed/sharded_test.cpp
  io/checkpoint_file_test.cpp
  io/compact_file_test.cpp
  io/scheduler_test.cpp
  io/several_models_test.cpp
  io/trainable_only_test.cpp
  io/unusual_files_test.cpp
  io/weights_test.cpp
  kernels/gemm_test.cpp
  kernels/int16_test.cpp
  kernels/int8_test.cpp
  kernels/number_formats_test.cpp
  kernels/rows_test.cpp
  kernels/subnormals_test.cpp
  ops/attention_test.cpp
  ops/channel_norm_test.cpp
  ops/convolution_test.cpp
  ops/dropout_test.cpp
  ops/gelu_test.cpp
  ops/layer_norm_test.cpp
  ops/linear_cross_entropy_test.cpp
  ops/linear_test.cpp
  ops/llama_block_test.cpp
  ops/lora_test.cpp
  ops/matmul_dtype_test.cpp
  ops/quantized_test.cpp
  ops/norm_test.cpp
  ops/recurrent_test.cpp
  ops/small_layers_test.cpp
  ops/rotary_test.cpp
  ops/swiglu_test.cpp
  optim/clip_test.cpp
  optim/compact_test.cpp
  optim/factory_test.cpp
  optim/kernel_faults_test.cpp
  optim/lion_test.cpp
  optim/multi_tensor_test.cpp
  optim/muon_test.cpp
  optim/property_test.cpp
  optim/schedule_test.cpp
  optim/sgd_test.cpp
  optim/sparse_test.cpp
  step/average_test.cpp
  step/call_order_test.cpp
  step/changes_test.cpp
  step/copies_test.cpp
  step/joined_test.cpp
  step/rows_test.cpp
  step/sequences_test.cpp
  step/thread_modes_test.cpp
  step/true_gradients_test.cpp
  step/update_in_backward_test.cpp
  support/fixtures.cpp
  support/mode_users.cpp)
# CI runs these on the newest LibTorch too. They cover src/hooks, which uses its internals.
add_executable(hook_tests EXCLUDE_FROM_ALL
  amp/autocast_test.cpp
  amp/cast_policy_test.cpp
  amp/checkpoint_test.cpp
  amp/long_sums_test.cpp
  amp/replay_draws_test.cpp
  amp/scripted_test.cpp
  amp/stock_modules_test.cpp
  amp/stock_ops_test.cpp
  amp/widening_test.cpp
  diagnostics/memory_test.cpp
  ops/linear_test.cpp
  ops/norm_test.cpp
  step/rows_test.cpp
  step/thread_modes_test.cpp
  step/true_gradients_test.cpp
  step/update_in_backward_test.cpp
  support/fixtures.cpp)
foreach(target ampengine_tests hook_tests)
  target_link_libraries(${target} PRIVATE ampengine::ampengine test_kernels test_main)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)  # halves the build; the library does the work
  target_compile_definitions(${target} PRIVATE NDEBUG
    "AMPENGINE_TEST_CUDA=$<BOOL:${AMPENGINE_WITH_CUDA}>"
    "AMPENGINE_TEST_GLOO=$<BOOL:${AMPENGINE_GLOO}>" "AMPENGINE_TEST_NCCL=$<BOOL:${AMPENGINE_NCCL}>")
  ampengine_warnings(${target})
endforeach()
ampengine_compile_by_folder(hook_tests)
if(AMPENGINE_WITH_CUDA)
  target_sources(ampengine_tests PRIVATE cuda/gpu_test.cpp cuda/graph_test.cpp cuda/ranks_test.cpp optim/blend.cu)
  set_target_properties(ampengine_tests PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(ampengine_tests PRIVATE ampengine::torch_cuda)
endif()
ampengine_compile_by_folder(ampengine_tests)

# One ctest entry for each set of kernels, so that those this machine cannot run show as skipped.
function(add_suite name filter mode)
  add_test(NAME ${name} COMMAND ampengine_tests "--gtest_filter=${filter}")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "AMPENGINE_CPU_16BIT=${mode}")
endfunction()
# Each suite runs in the processor's own way with 16 bits. The tests that this choice can affect also
# run in both forced ways.
set(cpu_kernels avx512_bf16 wide_bf16 avx512_vnni avx512 wide avx_vnni avx2 portable aten)
list(JOIN cpu_kernels ":*/" named_kernels)
set(on_own_kernels "-*/${named_kernels}:*/grid:*/cuda:*/ranks:*/cuda_ranks")
add_suite(cpu "${on_own_kernels}" "")
set(mode_users "${CMAKE_CURRENT_BINARY_DIR}/mode_users.txt")
set_property(TEST cpu APPEND PROPERTY ENVIRONMENT "AMPENGINE_TEST_MODE_USERS=${mode_users}")
set_tests_properties(cpu PROPERTIES FIXTURES_SETUP mode_users)
foreach(kernels IN LISTS cpu_kernels)
  add_suite(kernels_${kernels} "*/${kernels}" "")
endforeach()
foreach(mode widen native)
  add_test(NAME cpu_${mode} COMMAND ampengine_tests "--gtest_flagfile=${mode_users}")
  set_tests_properties(cpu_${mode} PROPERTIES FIXTURES_REQUIRED mode_users ENVIRONMENT AMPENGINE_CPU_16BIT=${mode})
  add_suite(kernels_${mode} "LinearKernel.*:Loss.*:Muon.*:Precision.*-*/cuda" ${mode})
endforeach()
add_suite(kernels_grid "*/grid" "")
add_suite(kernels_cuda "*/cuda" "")

find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME layers COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/scripts/layers_test.py")
add_test(NAME cxx17 COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/scripts/cxx17_test.py"
                            "${CMAKE_CXX_COMPILER}" "${AMPENGINE_TORCH}")
function(add_ranks_test name script target)
  add_test(NAME ${name} COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/${script}"
                                $<TARGET_FILE:${target}> ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 DISABLED $<NOT:$<BOOL:${AMPENGINE_GLOO}>>)
endfunction()
add_ranks_test(ranks distributed/ranks_test.py ampengine_tests OnCpu)
add_ranks_test(ranks_sharded distributed/ranks_test.py ampengine_tests Sharded)
if(AMPENGINE_NCCL)
  add_ranks_test(ranks_cuda distributed/ranks_test.py ampengine_tests OnGpu)
endif()
foreach(mode widen native)
  add_ranks_test(ranks_${mode} distributed/ranks_test.py ampengine_tests OnCpu)
  set_tests_properties(ranks_${mode} PROPERTIES ENVIRONMENT AMPENGINE_CPU_16BIT=${mode})
endforeach()

add_subdirectory(cuda)

# For gate/gate.sh, which compares two builds.
add_executable(weight_bits gate/weight_bits.cpp)
target_link_libraries(weight_bits PRIVATE ampengine::ampengine)
target_compile_options(weight_bits PRIVATE -O0)
ampengine_warnings(weight_bits)

if(AMPENGINE_BUILD_EXAMPLES)
  add_ranks_test(example_ranks examples/ranks_test.py gpt Loopback)
  add_ranks_test(example_two_hosts examples/ranks_test.py gpt TwoHosts)
  foreach(name gpt resume data records chat pretrained hub)
    add_test(NAME example_${name} COMMAND Python3::Interpreter
             "${CMAKE_CURRENT_SOURCE_DIR}/examples/${name}_test.py" $<TARGET_FILE:gpt>)
  endforeach()
  set_tests_properties(example_pretrained example_hub example_chat example_records PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "LM_LACKS=$<JOIN:$<TARGET_PROPERTY:ampengine_lm,AMPENGINE_LACKS>, >")

  add_test(NAME example_gaussians COMMAND Python3::Interpreter
           "${CMAKE_CURRENT_SOURCE_DIR}/examples/gaussians_test.py" $<TARGET_FILE:gaussians>)

  add_executable(example_model examples/model_test.cpp)
  target_include_directories(example_model PRIVATE ../lm)
  target_link_libraries(example_model PRIVATE ampengine::lm test_main)
  target_compile_options(example_model PRIVATE -O0)
  ampengine_warnings(example_model)
  add_test(NAME example_model COMMAND example_model)

  # The docs' C++ snippets, which need only compile.
  file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
  add_custom_command(OUTPUT snippets.cpp DEPENDS docs/snippets.py ${pages}
                     COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/docs/snippets.py" snippets.cpp)
  add_library(doc_snippets OBJECT snippets.cpp)
  target_include_directories(doc_snippets PRIVATE .)
  target_compile_options(doc_snippets PRIVATE -O0 -w)
  target_link_libraries(doc_snippets PRIVATE ampengine::lm)
  add_test(NAME docs COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/docs/docs_test.py" $<TARGET_FILE:gpt>)

  # For peers/python_test.py, which needs the network, and is run by `./run peers`.
  add_executable(probe peers/probe.cpp)
  target_link_libraries(probe PRIVATE gpt_training)
  target_compile_options(probe PRIVATE -O0)
  ampengine_warnings(probe)
endif()
