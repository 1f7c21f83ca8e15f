# The library's own objects, with every kernel of the manifest and a driver that runs none of them.
target_compile_options(oneflash PRIVATE -fsanitize=fuzzer-no-link)

oneflash_write_stand_in_table("<name>")
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/table.cpp PROPERTIES COMPILE_OPTIONS -O0)

get_target_property(libraries oneflash LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "oneflash_kernels|::@")  # the second marks a folder's scope
add_executable(oneflash_fuzz calls.cpp idle_driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/table.cpp)
target_link_libraries(oneflash_fuzz PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:oneflash>,EXCLUDE,/driver[.]cpp>" ${libraries} -fsanitize=fuzzer)
add_dependencies(oneflash_fuzz oneflash)
