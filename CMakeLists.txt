cmake_minimum_required(VERSION 3.26)
project(pyllmtp LANGUAGES C CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(vendor/llama.cmake)
add_subdirectory(pyllmtp/native)
