# The quickstart, with ampengine taken from AMPENGINE_URL at AMPENGINE_TAG.
cmake_minimum_required(VERSION 3.25)
project(fetched_quickstart LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(ampengine GIT_REPOSITORY "${AMPENGINE_URL}" GIT_TAG "${AMPENGINE_TAG}")
FetchContent_MakeAvailable(ampengine)

add_executable(quickstart ../../examples/quickstart/main.cpp)
target_link_libraries(quickstart PRIVATE ampengine::ampengine)
