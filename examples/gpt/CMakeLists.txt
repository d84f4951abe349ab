# Flags, run folders and reports, compiled without LibTorch.
add_library(gpt_io STATIC
  run/html_report.cpp run/inputs.cpp run/launcher.cpp run/progress.cpp run/report.cpp
  run/run_folder.cpp run/settings.cpp run/svg_plot.cpp)
# lm/base has the code for files and text that the library and this program share.
target_include_directories(gpt_io PUBLIC . ../../include ../../lm)
set_source_files_properties(run/inputs.cpp PROPERTIES COMPILE_DEFINITIONS "GPT_PROJECT_FOLDER=\"${PROJECT_SOURCE_DIR}\"")
target_link_libraries(gpt_io PRIVATE ampengine::cli11 ampengine::json ampengine::spdlog)

add_library(gpt_training STATIC prompt.cpp step_graph.cpp train.cpp trainer.cpp)
target_link_libraries(gpt_training PUBLIC gpt_io ampengine::lm)
if(AMPENGINE_WITH_CUDA)
  target_compile_definitions(gpt_training PRIVATE GPT_WITH_CUDA)
  target_link_libraries(gpt_training PRIVATE ampengine::torch_cuda)
endif()
ampengine_compile_by_folder(gpt_io)
ampengine_compile_by_folder(gpt_training)

add_executable(gpt main.cpp)
target_link_libraries(gpt PRIVATE gpt_training)

foreach(target gpt_io gpt_training gpt)
  ampengine_warnings(${target})
  target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:-O1>")  # glue: build it quickly
endforeach()
