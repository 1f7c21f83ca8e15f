cmake_minimum_required(VERSION 3.16)
project(oneflash_example LANGUAGES C)

find_package(oneflash 0.1 REQUIRED)

add_executable(attention attention.c)
set_target_properties(attention PROPERTIES C_STANDARD 99)
target_link_libraries(attention PRIVATE oneflash::oneflash)
