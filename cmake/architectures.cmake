# Finds nvcc, and resolves ONEFLASH_CUDA_ARCHITECTURES into the list ONEFLASH_ARCHITECTURES.

find_program(ONEFLASH_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
set(ONEFLASH_ARCHITECTURES "")
set(ONEFLASH_NVCC_VERSION "")

if(ONEFLASH_FATBINS)
  oneflash_read_fatbin_folder(${ONEFLASH_FATBINS})
elseif(ONEFLASH_NVCC AND NOT ONEFLASH_CUDA_ARCHITECTURES STREQUAL "none")
  execute_process(COMMAND ${ONEFLASH_NVCC} --version OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${text}")
  set(ONEFLASH_NVCC_VERSION ${CMAKE_MATCH_1})
  execute_process(COMMAND ${ONEFLASH_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  if(ONEFLASH_NVCC_VERSION VERSION_LESS 12.1)  # the code for these chips has instructions of PTX 8.1
    string(REGEX REPLACE "sm_(89|90)" "" known "${known}")
  endif()

  if(ONEFLASH_CUDA_ARCHITECTURES MATCHES "^(all|release)$")
    # Machine code also runs on later chips of its major version, and PTX on all later chips.
    set(wanted 60 70 75 80 90a 100 120 80-ptx)
    # Jetson Orin. A release has one set of fatbins for every platform.
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64"
       OR ONEFLASH_CUDA_ARCHITECTURES STREQUAL "release")
      list(APPEND wanted 87)
    endif()
  elseif(ONEFLASH_CUDA_ARCHITECTURES STREQUAL "native")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE text ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${text}")
    list(TRANSFORM wanted REPLACE "\\." "")
  else()
    set(wanted ${ONEFLASH_CUDA_ARCHITECTURES})
  endif()
  list(TRANSFORM wanted REPLACE "^90$" "90a")  # plain sm_90 has no wgmma
  list(REMOVE_DUPLICATES wanted)
  if(wanted AND ONEFLASH_NVCC_VERSION VERSION_LESS 12.0)
    message(FATAL_ERROR "${ONEFLASH_NVCC} is nvcc ${ONEFLASH_NVCC_VERSION}, but C++20 needs 12.0 or "
                        "later: install a newer one, or set ONEFLASH_CUDA_ARCHITECTURES to 'none'")
  endif()

  foreach(architecture IN LISTS wanted)
    if(NOT architecture MATCHES "^([0-9]+)(a|-ptx)?$")
      message(FATAL_ERROR "ONEFLASH_CUDA_ARCHITECTURES has '${architecture}', but must be all, "
                          "release, native, none, or a list such as 80;90a;80-ptx")
    endif()
    if(known MATCHES "sm_${CMAKE_MATCH_1}[\r\n]")
      list(APPEND ONEFLASH_ARCHITECTURES ${architecture})
    elseif(NOT ONEFLASH_CUDA_ARCHITECTURES STREQUAL "all")
      string(REGEX MATCHALL "[0-9]+" known "${known}")
      message(FATAL_ERROR "ONEFLASH_CUDA_ARCHITECTURES asks for '${architecture}', but nvcc "
                          "${ONEFLASH_NVCC_VERSION} can build oneflash only for ${known}")
    endif()
  endforeach()
elseif(NOT ONEFLASH_CUDA_ARCHITECTURES MATCHES "^(all|native|none)$")
  message(FATAL_ERROR "ONEFLASH_CUDA_ARCHITECTURES is '${ONEFLASH_CUDA_ARCHITECTURES}', but there "
                      "is no nvcc: put it on PATH, set CUDA_HOME, or choose 'none'")
endif()
message(STATUS "oneflash: GPU architectures: [${ONEFLASH_ARCHITECTURES}]")

# A wheel has no room for all kernels on all chips. One that is `spare` only makes calls quicker that
# another kernel serves too, so a build for every chip leaves it out for the rarest.
function(oneflash_architectures_between least greatest spare small out)
  set(chosen "")
  foreach(architecture IN LISTS ONEFLASH_ARCHITECTURES)
    string(REGEX MATCH "^[0-9]+" number ${architecture})
    if(number GREATER_EQUAL least AND number LESS_EQUAL greatest)
      list(APPEND chosen ${architecture})
    endif()
  endforeach()
  if(spare AND "120" IN_LIST chosen AND "80-ptx" IN_LIST chosen)
    list(REMOVE_ITEM chosen 87 100 80-ptx)
  endif()
  # Turing runs Volta's code, and such a kernel uses nothing that Turing adds.
  if("70" IN_LIST chosen)
    list(REMOVE_ITEM chosen 75)
  endif()
  if(small)
    list(REMOVE_ITEM chosen 90a 100)
  endif()
  set(${out} "${chosen}" PARENT_SCOPE)
endfunction()

# The C++ initialiser of a list of cuda::Target.
function(oneflash_architecture_initialiser architectures out)
  list(TRANSFORM architectures REPLACE "^([0-9]+)-ptx$" "{\\1, Target::kPtx}")
  list(TRANSFORM architectures REPLACE "^([0-9]+)a$" "{\\1, Target::kExact}")
  list(TRANSFORM architectures REPLACE "^([0-9]+)$" "{\\1, Target::kMajor}")
  list(JOIN architectures ", " text)
  set(${out} "{${text}}" PARENT_SCOPE)
endfunction()
