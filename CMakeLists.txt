cmake_minimum_required(VERSION 3.26)
project(pyllmtp LANGUAGES C CXX)

option(PYLLMTP_PORTABLE "Loadable back ends and every CPU variant, for a wheel to pass on" OFF)
include(vendor/toolkits.cmake)
if(PYLLMTP_PORTABLE OR GGML_CUDA OR GGML_HIP OR GGML_VULKAN)
  set(PYLLMTP_MODULES ON)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # an install finds the toolkit that it was built with
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(MSVC)
  # The shim throws ggml's failed assertions through C functions, which /EHsc assumes never throw.
  string(REPLACE "/EHsc" "/EHs" CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
  add_compile_definitions(NOMINMAX)
endif()

include(vendor/llama.cmake)
include(vendor/notices.cmake)
include(vendor/converter.cmake)
add_subdirectory(pyllmtp/native)
