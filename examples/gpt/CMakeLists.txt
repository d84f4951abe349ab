# Flags, text and reports, compiled without LibTorch.
add_library(gpt_io STATIC corpus.cpp report.cpp settings.cpp)
target_include_directories(gpt_io PUBLIC .)
target_link_libraries(gpt_io PRIVATE ampengine::cli11 ampengine::json ampengine::spdlog)
ampengine_warnings(gpt_io)

add_library(gpt_model STATIC model.cpp)
target_include_directories(gpt_model PUBLIC .)
target_link_libraries(gpt_model PUBLIC ampengine::ampengine)
ampengine_warnings(gpt_model)

add_executable(gpt main.cpp train.cpp)
target_compile_definitions(gpt PRIVATE "GPT_PROJECT_FOLDER=\"${PROJECT_SOURCE_DIR}\"")
target_link_libraries(gpt PRIVATE gpt_io gpt_model)
ampengine_warnings(gpt)

foreach(target gpt_io gpt_model gpt)
  target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:-O1>")  # glue: build it quickly
endforeach()
