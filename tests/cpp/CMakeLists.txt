# A cross build needs GoogleTest's source: Debian's package puts it in /usr/src/googletest.
set(ONEFLASH_GOOGLETEST_SOURCE "" CACHE PATH "Build GoogleTest from here, and do not search for it")
if(ONEFLASH_GOOGLETEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${ONEFLASH_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_library(oneflash_test_cases OBJECT ${tests})
target_link_libraries(oneflash_test_cases PUBLIC oneflash_settings GTest::gtest_main)
target_compile_options(oneflash_test_cases PRIVATE -Og)  # compiling takes longer than running

# driver_test.cpp reads cuda.h where there is one.
cmake_path(GET ONEFLASH_NVCC PARENT_PATH cuda_bin)
find_path(ONEFLASH_CUDA_INCLUDE cuda.h HINTS ${cuda_bin}/../include ${cuda_bin}/../targets/x86_64-linux/include)
if(ONEFLASH_CUDA_INCLUDE AND NOT CMAKE_CROSSCOMPILING)
  target_include_directories(oneflash_test_cases SYSTEM PRIVATE ${ONEFLASH_CUDA_INCLUDE})
endif()

# Made of the library's own objects, so that tests reach what it does not export.
get_target_property(libraries oneflash LINK_LIBRARIES)
add_executable(oneflash_tests $<TARGET_OBJECTS:oneflash>)
target_link_libraries(oneflash_tests PRIVATE oneflash_test_cases ${libraries})
add_test(NAME unit COMMAND oneflash_tests --gtest_brief=1)

# The same tests, with the AMX model standing in for the avx512_bf16 instruction set.
if(TARGET oneflash_cpu_amx)
  list(REMOVE_ITEM libraries oneflash_cpu_avx512_bf16)
  add_executable(oneflash_amx_tests amx_model.cpp $<TARGET_OBJECTS:oneflash>)
  target_compile_definitions(oneflash_amx_tests PRIVATE ONEFLASH_ISA=avx512_bf16)
  target_compile_options(oneflash_amx_tests PRIVATE
    $<TARGET_PROPERTY:oneflash_cpu_avx512_bf16,COMPILE_OPTIONS> -O1)
  target_link_libraries(oneflash_amx_tests PRIVATE oneflash_test_cases ${libraries})
  add_test(NAME amx_model COMMAND oneflash_amx_tests --gtest_filter=Cpu/Attention.*/avx512_bf16)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME installed_example COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/c
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed "-DGENERATOR=${CMAKE_GENERATOR}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_example.cmake)
endif()
