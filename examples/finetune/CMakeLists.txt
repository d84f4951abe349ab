cmake_minimum_required(VERSION 3.21)
project(finetune CXX)

find_package(ampengine REQUIRED)
add_executable(finetune main.cpp)
target_link_libraries(finetune PRIVATE ampengine::lm)
