add_executable(bench_worker call_layers.cpp call_training.cpp
                            diagnostics_cases.cpp file_cases.cpp layer_cases.cpp layer_lists.cpp
                            matmul_sweep.cpp memory_meter.cpp model_cases.cpp optimizer_cases.cpp peak_case.cpp
                            stock_cases.cpp worker.cpp)
target_link_libraries(bench_worker PRIVATE gpt_training ampengine::json)
target_compile_options(bench_worker PRIVATE "$<$<CONFIG:Release>:-O1>")
ampengine_warnings(bench_worker)
ampengine_compile_by_folder(bench_worker)
# Only at this level do its sums stay in registers.
set_source_files_properties(peak_case.cpp PROPERTIES COMPILE_OPTIONS -O3)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
if(AMPENGINE_BUILD_TESTS)
  add_test(NAME benchmark_tools
           COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/tests/bench/bench_test.py" $<TARGET_FILE:bench_worker>)
endif()
