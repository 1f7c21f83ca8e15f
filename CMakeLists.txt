cmake_minimum_required(VERSION 3.25)
project(oneflash VERSION 0.1.0 LANGUAGES C CXX ASM)
set(ONEFLASH_VERSION_SUFFIX "")  # a nightly release writes its date and commit here

option(ONEFLASH_BUILD_TESTS "Build the C++ unit tests" OFF)
option(ONEFLASH_BUILD_EMULATOR "Build the test-only stand-in for the CUDA driver" OFF)
option(ONEFLASH_BUILD_FUZZER "Build the fuzzer of the C ABI, which needs clang" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)

# The settings that all of our C++ shares.
add_library(oneflash_settings INTERFACE)
target_include_directories(oneflash_settings INTERFACE include src)
target_compile_definitions(oneflash_settings INTERFACE ONEFLASH_BUILDING)
target_compile_options(oneflash_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
target_link_libraries(oneflash_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

add_library(oneflash SHARED)
target_link_libraries(oneflash PRIVATE oneflash_settings)
if(ZIG_TARGET)  # its standard headers take five times as long to read as a typical file of ours
  target_precompile_headers(oneflash PRIVATE
    <algorithm> <array> <cmath> <functional> <memory> <mutex> <span> <string> <thread> <vector>)
endif()

add_subdirectory(src/api)
add_subdirectory(src/cpu)
add_subdirectory(src/plan)
add_subdirectory(src/cuda)
include(cmake/install.cmake)

if(ONEFLASH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(ONEFLASH_BUILD_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
if(ONEFLASH_BUILD_FUZZER)
  add_subdirectory(tests/fuzz)
endif()
