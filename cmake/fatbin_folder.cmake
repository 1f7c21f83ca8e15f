# Lets one build embed the fatbins of another, so that a release compiles its GPU code once.
#
# A build leaves compiled.json beside its fatbins. It says how they were made and from which sources.
# As a script, this file writes it: cmake -DFOLDER=<kernels folder> -P fatbin_folder.cmake

get_filename_component(_oneflash_root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
file(GLOB_RECURSE ONEFLASH_KERNEL_SOURCES RELATIVE ${_oneflash_root}
     ${_oneflash_root}/src/core/*.h ${_oneflash_root}/src/kernels/*.h
     ${_oneflash_root}/src/kernels/*.cuh ${_oneflash_root}/src/kernels/*.cmake)

function(_oneflash_digest_sources out)
  set(digests "")
  foreach(source IN LISTS ONEFLASH_KERNEL_SOURCES)
    file(SHA256 ${_oneflash_root}/${source} digest)
    string(APPEND digests ${source} ${digest})
  endforeach()
  string(SHA256 digest "${digests}")
  set(${out} ${digest} PARENT_SCOPE)
endfunction()

# Sets what architectures.cmake would have learnt from nvcc.
function(oneflash_read_fatbin_folder folder)
  if(NOT EXISTS ${folder}/compiled.json)
    message(FATAL_ERROR "ONEFLASH_FATBINS is '${folder}', which has no compiled.json: it must be "
                        "the kernels folder of a finished build")
  endif()
  file(READ ${folder}/compiled.json json)
  foreach(field IN ITEMS sources nvcc architectures filter)
    string(JSON ${field} GET "${json}" ${field})
  endforeach()
  _oneflash_digest_sources(ours)
  if(NOT sources STREQUAL ours)
    message(FATAL_ERROR "ONEFLASH_FATBINS is '${folder}', which was compiled from another version "
                        "of src/kernels or src/core: compile it again")
  endif()
  set(ONEFLASH_NVCC_VERSION "${nvcc}" PARENT_SCOPE)
  set(ONEFLASH_ARCHITECTURES "${architectures}" PARENT_SCOPE)
  set(ONEFLASH_KERNEL_FILTER "${filter}" PARENT_SCOPE)
endfunction()

# Adds the target `fatbins`. `kernels` is the members of a JSON object, each followed by a comma.
function(oneflash_add_fatbin_folder folder fatbins kernels)
  string(REGEX REPLACE ",$" "" kernels "${kernels}")
  string(REGEX REPLACE "([\\\"])" "\\\\\\1" filter "${ONEFLASH_KERNEL_FILTER}")
  file(CONFIGURE OUTPUT ${folder}/planned.json @ONLY CONTENT [[{"nvcc": "@ONEFLASH_NVCC_VERSION@",
    "architectures": "@ONEFLASH_ARCHITECTURES@", "filter": "@filter@", "kernels": {@kernels@}}]])
  add_custom_target(fatbins ALL
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${fatbins}
    VERBATIM)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${FOLDER}/planned.json json)
  _oneflash_digest_sources(digest)
  string(JSON json SET "${json}" sources "\"${digest}\"")
  file(WRITE ${FOLDER}/compiled.json "${json}")
endif()
