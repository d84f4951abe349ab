# The small dependencies. Each is used header-only and privately, so that users of the library need
# none of them. An installed copy is preferred; failing that, a pinned release is downloaded.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

set(AMPENGINE_DEPENDENCY_ROOT "" CACHE PATH "A prefix searched first for the small dependencies")

function(ampengine_download name repository tag out)
  # A source folder that does not exist keeps FetchContent from running the project's own CMake.
  FetchContent_Declare(ampengine_${name}
                       URL "https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz"
                       SOURCE_SUBDIR headers-only)
  message(STATUS "ampengine: ${name} is not installed; downloading ${tag}")
  FetchContent_MakeAvailable(ampengine_${name})
  set(${out} "${ampengine_${name}_SOURCE_DIR}" PARENT_SCOPE)
endfunction()

# Defines ampengine::<name>, with the folder that holds `header`.
function(ampengine_header_library name header repository tag)
  set(folder folder-NOTFOUND)  # or a variable of the calling project would stop the search
  find_path(folder "${header}" PATHS "${AMPENGINE_DEPENDENCY_ROOT}/include" NO_DEFAULT_PATH NO_CACHE)
  find_path(folder "${header}" NO_CACHE)
  if(NOT folder)
    ampengine_download(${name} ${repository} ${tag} source)
    set(folder "${source}/include")
    if(EXISTS "${source}/${header}")
      set(folder "${source}")
    endif()
  endif()
  add_library(ampengine::${name} INTERFACE IMPORTED)
  target_include_directories(ampengine::${name} INTERFACE "${folder}")
  set(ampengine_${name}_folder "${folder}" PARENT_SCOPE)
endfunction()

# fmt always comes with spdlog, bundled or beside it, so that there is one version of it. Files that
# use either are compiled without LibTorch's include folder, which holds yet another fmt.
ampengine_header_library(spdlog spdlog/spdlog.h gabime/spdlog v1.15.3)
target_compile_definitions(ampengine::spdlog INTERFACE FMT_HEADER_ONLY)
if(NOT EXISTS "${ampengine_spdlog_folder}/spdlog/fmt/bundled/format.h")
  target_compile_definitions(ampengine::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
endif()

ampengine_header_library(json nlohmann/json.hpp nlohmann/json v3.12.0)
ampengine_header_library(xxhash xxhash.h Cyan4973/xxHash v0.8.3)

if(AMPENGINE_BUILD_EXAMPLES OR AMPENGINE_BUILD_TESTS)
  ampengine_header_library(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.5.0)
endif()

if(AMPENGINE_BUILD_TESTS)
  set(gtest_source "${AMPENGINE_DEPENDENCY_ROOT}/src/googletest")
  if(NOT EXISTS "${gtest_source}/googletest/src/gtest-all.cc")
    find_package(GTest CONFIG QUIET)
    if(NOT GTest_FOUND)
      ampengine_download(googletest google/googletest v1.16.0 gtest_source)
    endif()
  endif()
  if(NOT TARGET GTest::gtest)
    add_library(ampengine_gtest STATIC EXCLUDE_FROM_ALL "${gtest_source}/googletest/src/gtest-all.cc")
    target_include_directories(ampengine_gtest SYSTEM PUBLIC "${gtest_source}/googletest/include"
                               PRIVATE "${gtest_source}/googletest")
    target_compile_options(ampengine_gtest PRIVATE -O0)
    add_library(GTest::gtest ALIAS ampengine_gtest)
  endif()
endif()
