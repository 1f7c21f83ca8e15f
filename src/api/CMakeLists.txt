file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(oneflash PRIVATE ${sources})
set_source_files_properties(entry.cpp sized_structs.cpp TARGET_DIRECTORY oneflash
  PROPERTIES COMPILE_DEFINITIONS "ONEFLASH_VERSION=\"${PROJECT_VERSION}${ONEFLASH_VERSION_SUFFIX}\"")
