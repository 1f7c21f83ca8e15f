# The library's own objects, with every kernel of the manifest and a driver that runs none of them.
target_compile_options(oneflash PRIVATE -fsanitize=fuzzer-no-link)

set(ONEFLASH_ARCHITECTURES 61 70 75 80 90a 100 120 80-ptx)
oneflash_architecture_initialiser("${ONEFLASH_ARCHITECTURES}" ALL_TARGETS)
get_property(DECLARATIONS GLOBAL PROPERTY ONEFLASH_DECLARATIONS)
get_property(names GLOBAL PROPERTY ONEFLASH_KERNEL_NAMES)
set(ROWS "")
foreach(name IN LISTS names)
  get_property(bounds GLOBAL PROPERTY ONEFLASH_KERNEL_SM_${name})
  get_property(row GLOBAL PROPERTY ONEFLASH_KERNEL_ROW_${name})
  oneflash_architectures_between(${bounds} architectures)
  oneflash_architecture_initialiser("${architectures}" targets)
  string(APPEND ROWS "${row}, nullptr, ${targets}),\n")
endforeach()
configure_file(${PROJECT_SOURCE_DIR}/cmake/table.cpp.in table.cpp @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/table.cpp PROPERTIES COMPILE_OPTIONS -O0)

get_target_property(libraries oneflash LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "oneflash_kernels|::@")  # the second marks a folder's scope
add_executable(oneflash_fuzz calls.cpp idle_driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/table.cpp)
target_link_libraries(oneflash_fuzz PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:oneflash>,EXCLUDE,/driver[.]cpp>" ${libraries} -fsanitize=fuzzer)
add_dependencies(oneflash_fuzz oneflash)
