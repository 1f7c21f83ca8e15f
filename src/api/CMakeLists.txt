target_sources(oneflash PRIVATE arguments.cpp device_indices.cpp entry.cpp index_check.cpp normalise.cpp)
set_source_files_properties(entry.cpp TARGET_DIRECTORY oneflash
  PROPERTIES COMPILE_DEFINITIONS "ONEFLASH_VERSION=\"${PROJECT_VERSION}${ONEFLASH_VERSION_SUFFIX}\"")
