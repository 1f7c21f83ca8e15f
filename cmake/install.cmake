# What the library exports, and how it is installed: under a prefix, or inside the Python package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(WIN32)
  set_target_properties(oneflash PROPERTIES PREFIX "")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_link_options(oneflash PRIVATE -static)  # or the DLL needs MinGW's runtime beside it
  endif()
elseif(NOT APPLE)
  # Hidden visibility alone still exports the standard library's template instances.
  set(export_map "${CMAKE_CURRENT_LIST_DIR}/exports.map")
  # Worker threads outlive a call, so their code must outlive dlclose.
  target_link_options(oneflash PRIVATE "-Wl,--version-script,${export_map}" -Wl,-z,nodelete)
  set_target_properties(oneflash PROPERTIES LINK_DEPENDS "${export_map}")
endif()

if(SKBUILD)
  # A wheel cannot hold symbolic links, so the library has no version in its name.
  set(library_dir oneflash/lib)
  set(dll_dir oneflash/lib)
  set(include_dir oneflash/include)
  # The .pth file puts flash_attn on the path. An editable install leaves that in the checkout.
  set(path_file python/oneflash.pth)
  if(SKBUILD_STATE STREQUAL "editable")
    file(READ ${path_file} folder)
    set(path_file ${PROJECT_BINARY_DIR}/oneflash.pth)
    file(WRITE ${path_file} "${PROJECT_SOURCE_DIR}/python/${folder}")
  endif()
  install(FILES ${path_file} DESTINATION .)
else()
  set_target_properties(oneflash PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(dll_dir ${CMAKE_INSTALL_BINDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
endif()

add_library(oneflash::oneflash ALIAS oneflash)
target_include_directories(oneflash INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${include_dir}>")

install(TARGETS oneflash EXPORT oneflash
  LIBRARY DESTINATION ${library_dir}
  ARCHIVE DESTINATION ${library_dir}
  RUNTIME DESTINATION ${dll_dir})
install(FILES include/oneflash.h DESTINATION ${include_dir})
install(EXPORT oneflash NAMESPACE oneflash:: FILE oneflashConfig.cmake
  DESTINATION ${library_dir}/cmake/oneflash)
write_basic_package_version_file(oneflashConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/oneflashConfigVersion.cmake
  DESTINATION ${library_dir}/cmake/oneflash)
