# Turns the rows of src/kernels/manifest.cmake into one source file and one fatbin each, and into
# the host's table of them.

set(ONEFLASH_CUDA_ARCHITECTURES "all" CACHE STRING
  "GPUs to compile for: all, release, native, none, or a list such as 80;90a;80-ptx")
set(ONEFLASH_KERNEL_FILTER "" CACHE STRING "For development: build only the kernels that match")
set(ONEFLASH_FATBINS "" CACHE PATH "The kernels folder of another build, to embed without nvcc")
include(${CMAKE_CURRENT_LIST_DIR}/fatbin_folder.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

set(ONEFLASH_KERNEL_DIR ${PROJECT_BINARY_DIR}/kernels CACHE INTERNAL "")
file(MAKE_DIRECTORY ${ONEFLASH_KERNEL_DIR})

function(_oneflash_append property text)
  set_property(GLOBAL APPEND_STRING PROPERTY ${property} "${text}")
endfunction()

# "head_dim=64 rows=128" gives the C++ for that KernelSpec, and "_hd64_r128" for the kernel's name.
function(_oneflash_read_spec dtype features spec out_code out_suffix)
  list(TRANSFORM features REPLACE ".+" "\"\\0\"")
  list(JOIN features ", " features)
  set(code "[] { ::oneflash::KernelSpec spec{}; spec.features = ::oneflash::features_named({${features}});")
  set(suffix "")
  if(NOT dtype STREQUAL "any")
    string(TOUPPER ${dtype} upper)
    string(APPEND code " spec.dtype = ::oneflash::DType::k${upper};")
    set(suffix "_${dtype}")
  endif()
  string(REGEX MATCHALL "[a-z_]+=[0-9]+" fields "${spec}")
  foreach(field IN LISTS fields)
    string(APPEND code " spec.${field};")
    string(REGEX REPLACE "([a-z])[a-z][a-z]+_?" "\\1" short ${field})
    string(REPLACE "=" "" short ${short})
    string(APPEND suffix "_${short}")
  endforeach()
  set(${out_code} "${code} return spec; }()" PARENT_SCOPE)
  set(${out_suffix} "${suffix}" PARENT_SCOPE)
endfunction()

function(_oneflash_compile name architectures hot ampere registers)
  set(flags -std=c++20 -O3 --expt-relaxed-constexpr -Wno-deprecated-gpu-targets -fatbin
            -Xfatbin -compress-all -Xptxas -v -I${PROJECT_SOURCE_DIR}/src ${ONEFLASH_NVCC_FLAGS})
  if(registers)
    list(APPEND flags -Xptxas --maxrregcount=${registers},--override-directive-values)
  endif()
  foreach(architecture IN LISTS architectures)
    if(architecture MATCHES "^(.*)-ptx$")
      list(APPEND flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    elseif(ampere AND architecture MATCHES "^([89][0-9]|1[0-9][0-9])")
      list(APPEND flags -gencode=arch=compute_80,code=sm_${CMAKE_MATCH_1})
    else()
      list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  set(stem ${ONEFLASH_KERNEL_DIR}/${name})
  add_custom_command(
    OUTPUT ${stem}.fatbin
    COMMAND ${CMAKE_COMMAND} -DNVCC=${ONEFLASH_NVCC} "-DFLAGS=${flags}" -DSTEM=${stem} -DHOT=${hot}
            -P ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake
    DEPENDS ${stem}.cu ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake
    DEPFILE ${stem}.d
    COMMENT "Compiling kernel ${name}"
    VERBATIM)
  _oneflash_append(ONEFLASH_COMPILED "\"${name}\": \"${architectures}\",")
endfunction()

function(_oneflash_embed name folder)
  set(fatbin ${folder}/${name}.fatbin)
  set_property(GLOBAL APPEND PROPERTY ONEFLASH_FATBINS ${fatbin})
  _oneflash_append(ONEFLASH_IMAGES "EMBED(oneflash_image_${name}, \"${fatbin}\")\n")
  _oneflash_append(ONEFLASH_DECLARATIONS "extern \"C\" const unsigned char oneflash_image_${name}[];\n")
endfunction()

function(oneflash_kernels family)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HOT;AMPERE;SPARE;SMALL"
                        "KERNEL;LAYOUT;SOURCE;LAYOUT_SOURCE;MOST_REGISTERS;TAG" "SM;EXCEPT;DTYPES;FEATURES;SPECS")
  list(GET arg_SM 0 least)
  list(GET arg_SM 1 greatest)
  oneflash_architectures_between(${least} ${greatest} ${arg_SPARE} ${arg_SMALL} architectures)
  list(REMOVE_ITEM architectures ${arg_EXCEPT})
  oneflash_architecture_initialiser("${architectures}" targets)
  if(NOT arg_DTYPES)
    set(arg_DTYPES any)
  endif()
  if(NOT arg_SPECS)
    set(arg_SPECS "-")
  endif()
  _oneflash_append(ONEFLASH_DECLARATIONS "#include \"kernels/${arg_LAYOUT_SOURCE}\"\n")
  foreach(dtype IN LISTS arg_DTYPES)
    foreach(spec IN LISTS arg_SPECS)
      _oneflash_read_spec(${dtype} "${arg_FEATURES}" "${spec}" code suffix)
      string(JOIN _ name ${family}${suffix} ${arg_TAG})
      if(NOT name MATCHES "${ONEFLASH_KERNEL_FILTER}")
        continue()
      endif()
      file(CONFIGURE OUTPUT ${ONEFLASH_KERNEL_DIR}/${name}.cu @ONLY CONTENT
"#include \"kernels/${arg_SOURCE}\"
namespace {
constexpr ::oneflash::KernelSpec kSpec = ${code};
}
using Kernel = ::oneflash::${arg_KERNEL}<kSpec>;
OF_DEFINE_KERNEL(${name}, Kernel)
")
      set(row "describe<${arg_LAYOUT}, ${code}>(\"${family}\", \"${name}\"")
      # The emulator's build reads these.
      set_property(GLOBAL APPEND PROPERTY ONEFLASH_KERNEL_NAMES ${name})
      set_property(GLOBAL PROPERTY ONEFLASH_KERNEL_SM_${name} ${least} ${greatest})
      set_property(GLOBAL PROPERTY ONEFLASH_KERNEL_LEFT_OUT_${name} ${arg_SPARE} ${arg_SMALL})
      set_property(GLOBAL PROPERTY ONEFLASH_KERNEL_ROW_${name} "${row}")
      if(architectures)
        if(ONEFLASH_FATBINS)
          _oneflash_embed(${name} ${ONEFLASH_FATBINS})
        else()
          _oneflash_compile(${name} "${architectures}" ${arg_HOT} ${arg_AMPERE}
                            "${arg_MOST_REGISTERS}")
          _oneflash_embed(${name} ${ONEFLASH_KERNEL_DIR})
        endif()
        _oneflash_append(ONEFLASH_ROWS "${row}, oneflash_image_${name}, ${targets}),\n")
      endif()
    endforeach()
  endforeach()
endfunction()

# The lint reads every source in the folder.
function(_oneflash_remove_stale_sources)
  get_property(names GLOBAL PROPERTY ONEFLASH_KERNEL_NAMES)
  file(GLOB sources ${ONEFLASH_KERNEL_DIR}/*.cu)
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    if(NOT name IN_LIST names)
      file(REMOVE ${source})
    endif()
  endforeach()
endfunction()

# Builds the manifest's kernels into `target`.
function(oneflash_embed_kernels target)
  include(${PROJECT_SOURCE_DIR}/src/kernels/manifest.cmake)
  _oneflash_remove_stale_sources()
  foreach(part IN ITEMS FATBINS COMPILED IMAGES DECLARATIONS ROWS)
    get_property(${part} GLOBAL PROPERTY ONEFLASH_${part})
  endforeach()
  oneflash_architecture_initialiser("${ONEFLASH_ARCHITECTURES}" ALL_TARGETS)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/images.S.in ${ONEFLASH_KERNEL_DIR}/images.S @ONLY)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/table.cpp.in ${ONEFLASH_KERNEL_DIR}/table.cpp @ONLY)
  add_library(oneflash_kernels OBJECT ${ONEFLASH_KERNEL_DIR}/images.S
                                      ${ONEFLASH_KERNEL_DIR}/table.cpp ${FATBINS})
  set_source_files_properties(${ONEFLASH_KERNEL_DIR}/images.S PROPERTIES OBJECT_DEPENDS "${FATBINS}")
  target_link_libraries(oneflash_kernels PRIVATE oneflash_settings)
  target_link_libraries(${target} PRIVATE oneflash_kernels)
  if(COMPILED)
    oneflash_add_fatbin_folder(${ONEFLASH_KERNEL_DIR} "${FATBINS}" "${COMPILED}")
    add_dependencies(oneflash_kernels fatbins)
  endif()
endfunction()

# For tests that stand in for the driver: writes table.cpp with every kernel, for the architectures of
# a release. A kernel's image is the text of `image`, with its name in place of <name>.
function(oneflash_write_stand_in_table image)
  set(ONEFLASH_ARCHITECTURES 60 70 75 80 90a 100 120 80-ptx)
  set(ONEFLASH_NVCC_VERSION emulated)
  oneflash_architecture_initialiser("${ONEFLASH_ARCHITECTURES}" ALL_TARGETS)
  get_property(DECLARATIONS GLOBAL PROPERTY ONEFLASH_DECLARATIONS)
  get_property(names GLOBAL PROPERTY ONEFLASH_KERNEL_NAMES)
  set(ROWS "")
  foreach(name IN LISTS names)
    get_property(bounds GLOBAL PROPERTY ONEFLASH_KERNEL_SM_${name})
    get_property(row GLOBAL PROPERTY ONEFLASH_KERNEL_ROW_${name})
    get_property(left_out GLOBAL PROPERTY ONEFLASH_KERNEL_LEFT_OUT_${name})
    oneflash_architectures_between(${bounds} ${left_out} architectures)
    oneflash_architecture_initialiser("${architectures}" targets)
    string(REPLACE "<name>" ${name} text "${image}")
    string(APPEND ROWS "${row}, reinterpret_cast<const unsigned char*>(\"${text}\"), ${targets}),\n")
  endforeach()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/table.cpp.in table.cpp @ONLY)
endfunction()
