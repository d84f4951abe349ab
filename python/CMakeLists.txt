# The Python module, which pip builds through pyproject.toml. It carries its own copy of the library.
cmake_minimum_required(VERSION 3.25)
project(ampengine_python LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/installed_torch.py"
                OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(AMPENGINE_TORCH_ROOT "${torch}" CACHE PATH "" FORCE)

if(ampengine_ROOT)  # a library that is built already
  find_package(ampengine REQUIRED)
  include(../cmake/compile_options.cmake)
else()
  if(NOT AMPENGINE_DEPENDENCY_ROOT)
    execute_process(COMMAND bash -c [[root=$1; source "$0"; install_small_libraries]]
                    "${PROJECT_SOURCE_DIR}/../scripts/setup.sh" "${PROJECT_BINARY_DIR}")
    set(AMPENGINE_DEPENDENCY_ROOT "${PROJECT_BINARY_DIR}/.deps/small" CACHE PATH "")
  endif()
  set(AMPENGINE_DISTRIBUTED OFF CACHE BOOL "")  # Python programs have torch.distributed
  set(CMAKE_SKIP_BUILD_RPATH ON)  # `import torch` has loaded all that the library needs
  add_subdirectory(.. library)
endif()

Python_add_library(_C MODULE WITH_SOABI
  binding/layers.cpp binding/models.cpp binding/module.cpp binding/optimizers.cpp binding/scopes.cpp)
target_link_libraries(_C PRIVATE ampengine::ampengine "${torch}/lib/libtorch_python.so")
target_compile_options(_C PRIVATE -O1)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden CXX_EXTENSIONS OFF INSTALL_RPATH "$ORIGIN")
ampengine_warnings(_C)
ampengine_compile_by_folder(_C)

file(STRINGS "${torch}/version.py" version REGEX "^__version__")
file(WRITE "${PROJECT_BINARY_DIR}/_torch_version.py" "${version}\n")

install(TARGETS _C DESTINATION ampengine COMPONENT python)
install(FILES "$<TARGET_FILE:ampengine::ampengine>" RENAME "$<TARGET_SONAME_FILE_NAME:ampengine::ampengine>"
        DESTINATION ampengine COMPONENT python)
install(FILES "${PROJECT_BINARY_DIR}/_torch_version.py" DESTINATION ampengine COMPONENT python)
