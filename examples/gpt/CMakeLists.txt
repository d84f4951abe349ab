# Flags, text, tokenizers, folders and reports, compiled without LibTorch.
add_library(gpt_io STATIC
  chat/chat_format.cpp chat/jinja.cpp chat/jinja_expression.cpp chat/jinja_values.cpp
  data/corpus.cpp data/data_files.cpp data/samples.cpp data/scratch_file.cpp
  hub/hub.cpp hub/whole_file.cpp
  model/model_folder.cpp model/saved_model.cpp
  run/html_report.cpp run/inputs.cpp run/json_file.cpp run/launcher.cpp run/progress.cpp
  run/report.cpp run/run_folder.cpp run/settings.cpp run/svg_plot.cpp
  text/bpe.cpp text/bpe_tokenizer.cpp text/text.cpp text/text_reader.cpp text/tokenizer.cpp
  text/tokenizer_files.cpp)
target_include_directories(gpt_io PUBLIC . ../../include)
target_compile_definitions(gpt_io PRIVATE "GPT_PROJECT_FOLDER=\"${PROJECT_SOURCE_DIR}\"")
target_link_libraries(gpt_io PRIVATE ampengine::cli11 ampengine::json ampengine::spdlog ampengine::xxhash)

# The versioned names come first: an unpacked -dev package has headers, but no shared library.
list(APPEND CMAKE_PREFIX_PATH "${AMPENGINE_DEPENDENCY_ROOT}")
find_path(zlib_folder zlib.h NO_CACHE)
find_library(zlib NAMES libz.so.1 z NO_CACHE)
if(NOT zlib_folder OR NOT zlib)
  message(FATAL_ERROR "ampengine: the GPT example needs zlib and its headers (zlib1g-dev or "
                      "zlib-devel); install them, or set AMPENGINE_BUILD_EXAMPLES=OFF")
endif()
target_include_directories(gpt_io SYSTEM PRIVATE "${zlib_folder}")
target_link_libraries(gpt_io PRIVATE "${zlib}")

# Builds `source` against the library if it is found, and else without_<name>.cpp beside it.
function(gpt_optional_library name header source)
  set(folder folder-NOTFOUND)
  set(library library-NOTFOUND)
  if(AMPENGINE_GPT_PRETRAINED)
    find_path(folder "${header}" NO_CACHE)
    find_library(library NAMES ${ARGN} NO_CACHE)
  endif()
  if(folder AND library)
    target_sources(gpt_io PRIVATE ${source})
    target_include_directories(gpt_io SYSTEM PRIVATE "${folder}")
    target_link_libraries(gpt_io PRIVATE "${library}")
  else()
    message(STATUS "ampengine: the GPT example is built without ${name}, which --init-from uses")
    cmake_path(REPLACE_FILENAME source without_${name}.cpp)
    target_sources(gpt_io PRIVATE ${source})
    set_target_properties(gpt_io PROPERTIES GPT_PRETRAINED OFF)
  endif()
endfunction()
option(AMPENGINE_GPT_PRETRAINED "Let the GPT example use PCRE2 and libcurl, for --init-from" ON)
gpt_optional_library(pcre2 pcre2.h text/pre_tokenizer.cpp libpcre2-8.so.0 pcre2-8)
gpt_optional_library(curl curl/curl.h hub/download.cpp libcurl.so.4 libcurl-gnutls.so.4 libcurl.so)

add_library(gpt_model STATIC
  data/batches.cpp
  model/generate.cpp model/gpt2.cpp model/layers.cpp model/llama.cpp model/model.cpp
  model/model_weights.cpp
  step_graph.cpp train.cpp trainer.cpp)
target_link_libraries(gpt_model PUBLIC ampengine::ampengine gpt_io)
if(AMPENGINE_WITH_CUDA)
  target_compile_definitions(gpt_model PRIVATE GPT_WITH_CUDA)
  target_link_libraries(gpt_model PRIVATE ampengine::torch_cuda)
endif()
ampengine_compile_by_folder(gpt_io)
ampengine_compile_by_folder(gpt_model)

add_executable(gpt main.cpp)
target_link_libraries(gpt PRIVATE gpt_model)

foreach(target gpt_io gpt_model gpt)
  ampengine_warnings(${target})
  target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:-O1>")  # glue: build it quickly
endforeach()
