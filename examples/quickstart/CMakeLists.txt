cmake_minimum_required(VERSION 3.21)
project(quickstart LANGUAGES CXX)

find_package(ampengine REQUIRED)
add_executable(quickstart main.cpp)
target_link_libraries(quickstart PRIVATE ampengine::ampengine)
