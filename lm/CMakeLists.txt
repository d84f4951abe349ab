# ampengine::lm. Only the models and the batches need LibTorch; the rest is compiled without it.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*.cpp)
set(with_torch data/batches.cpp model/generate.cpp model/gpt2.cpp model/layers.cpp model/llama.cpp
               model/model.cpp model/weights.cpp)
set(optional data/parquet_records.cpp data/table_records.cpp hub/download.cpp tokenizer/nfc.cpp
             tokenizer/pre_tokenizer.cpp)
list(REMOVE_ITEM sources ${with_torch} ${optional})
list(FILTER sources EXCLUDE REGEX "/without_")

add_library(ampengine_lm_text OBJECT ${sources})
target_include_directories(ampengine_lm_text PRIVATE . ../include)
target_link_libraries(ampengine_lm_text PRIVATE ampengine::json ampengine::spdlog ampengine::xxhash)

add_library(ampengine_lm SHARED ${with_torch} $<TARGET_OBJECTS:ampengine_lm_text>)
add_library(ampengine::lm ALIAS ampengine_lm)
target_include_directories(ampengine_lm PRIVATE .)
target_link_libraries(ampengine_lm PUBLIC ampengine::ampengine)
target_link_options(ampengine_lm PRIVATE LINKER:--no-undefined)
set_target_properties(ampengine_lm PROPERTIES EXPORT_NAME lm
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# Links the libraries, and sets `found`. Each is a list of names with | between them, of which the
# versioned come first: an unpacked -dev package has headers, but no shared library.
list(APPEND CMAKE_PREFIX_PATH "${AMPENGINE_DEPENDENCY_ROOT}")
function(lm_use_library found header)
  set(${found} OFF PARENT_SCOPE)
  set(folder folder-NOTFOUND)
  find_path(folder "${header}" HINTS ${pyarrow}/include NO_CACHE)
  foreach(names IN LISTS ARGN)
    set(library library-NOTFOUND)
    string(REPLACE "|" ";" names "${names}")
    find_library(library NAMES ${names} HINTS ${pyarrow} NO_CACHE)
    if(NOT folder OR NOT library)
      return()
    endif()
    list(APPEND libraries "${library}")
  endforeach()
  target_include_directories(ampengine_lm_text SYSTEM PRIVATE "${folder}")
  target_link_libraries(ampengine_lm PRIVATE ${libraries})
  set(${found} ON PARENT_SCOPE)
endfunction()

# Builds `source` against the library if it is found, and else without_<name>.cpp beside it.
function(lm_optional_library name source header)
  set(has_library OFF)
  if(AMPENGINE_GPT_PRETRAINED)
    lm_use_library(has_library "${header}" ${ARGN})
  endif()
  if(NOT has_library)
    message(STATUS "ampengine: ampengine::lm is built without ${name}")
    cmake_path(REPLACE_FILENAME source without_${name}.cpp)
    set_property(TARGET ampengine_lm APPEND PROPERTY AMPENGINE_LACKS ${name})
  endif()
  target_sources(ampengine_lm_text PRIVATE ${source})
endfunction()

# The Arrow project's own wheel holds its C++ libraries, and may lie beside LibTorch's.
set(pyarrow "${AMPENGINE_TORCH}/../pyarrow")
file(GLOB arrow_version RELATIVE "${pyarrow}" "${pyarrow}/libarrow.so.????")
cmake_path(GET arrow_version EXTENSION arrow_suffix)

lm_use_library(has_zlib zlib.h "libz.so.1|z")
if(NOT has_zlib)
  message(FATAL_ERROR "ampengine: ampengine::lm needs zlib and its headers (zlib1g-dev or zlib-devel); "
                      "install them, or set AMPENGINE_BUILD_LM and AMPENGINE_BUILD_EXAMPLES to OFF")
endif()
option(AMPENGINE_GPT_PRETRAINED "Let ampengine::lm use the optional libraries that are found" ON)
lm_optional_library(pcre2 tokenizer/pre_tokenizer.cpp pcre2.h "libpcre2-8.so.0|pcre2-8")
lm_optional_library(utf8proc tokenizer/nfc.cpp utf8proc.h utf8proc)
lm_optional_library(curl hub/download.cpp curl/curl.h "libcurl.so.4|libcurl-gnutls.so.4|libcurl.so")
lm_optional_library(libcsv data/table_records.cpp csv.h csv)
lm_optional_library(arrow data/parquet_records.cpp parquet/arrow/reader.h
                    "libarrow${arrow_suffix}|arrow" "libparquet${arrow_suffix}|parquet")

foreach(target ampengine_lm_text ampengine_lm)
  ampengine_compile_by_folder(${target})
  ampengine_warnings(${target})
  target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:-O1>" -fno-semantic-interposition)
  set_target_properties(${target} PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
endforeach()
# One file with LibTorch's headers is quicker than two.
set_source_files_properties(${with_torch} PROPERTIES UNITY_GROUP ampengine_lm_model)
