# Builds, in this folder of the build tree (see docs/emulator.md):
#   liboneflash_emulated.so  the C ABI and the CUDA driver; the file to load
#   liboneflash_host.so      the product's own host objects, with a table of the modules below
#   modules/<kernel>.so      each kernel of the manifest, compiled as host C++
#   kernels.txt              their names and families

set(modules ${CMAKE_CURRENT_BINARY_DIR}/modules)
set(native -march=native -ffp-contract=off)

file(GLOB machine CONFIGURE_DEPENDS machine/*.cpp)
add_library(oneflash_emulated SHARED abi.cpp driver.cpp ${machine})
target_include_directories(oneflash_emulated PRIVATE .)
target_compile_options(oneflash_emulated PRIVATE ${native} -fno-semantic-interposition)
target_compile_definitions(oneflash_emulated PRIVATE OF_HOST_LIBRARY="$<TARGET_FILE:oneflash_host>")
target_link_options(oneflash_emulated PRIVATE LINKER:--no-as-needed LINKER:-Bsymbolic)
target_link_libraries(oneflash_emulated PRIVATE oneflash_settings oneflash_host)

add_custom_target(emulator DEPENDS oneflash_emulated)

function(oneflash_emulated_module name source least greatest)
  add_library(module_${name} MODULE ${source})
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  set_target_properties(module_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${modules} LINK_DEPENDS_NO_SHARED ON)
  # This folder comes first, so that its kernels/ptx takes the place of the real one.
  target_include_directories(module_${name} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(module_${name} PRIVATE
    OF_LEAST_ARCHITECTURE=${least} OF_GREATEST_ARCHITECTURE=${greatest})
  target_compile_options(module_${name} PRIVATE
    ${native} -O1 -fno-strict-aliasing -fno-exceptions -fno-plt -fsanitize=thread,alignment
    -fno-sanitize-recover=alignment  # halves the time to compile
    $<$<CXX_COMPILER_ID:GNU>:--param=tsan-instrument-func-entry-exit=0>)
  target_link_libraries(module_${name} PRIVATE oneflash_emulated)
  add_dependencies(emulator module_${name})
endfunction()

get_property(names GLOBAL PROPERTY ONEFLASH_KERNEL_NAMES)
set(listing "")
foreach(name IN LISTS names)
  get_property(bounds GLOBAL PROPERTY ONEFLASH_KERNEL_SM_${name})
  get_property(row GLOBAL PROPERTY ONEFLASH_KERNEL_ROW_${name})
  oneflash_emulated_module(${name} ${ONEFLASH_KERNEL_DIR}/${name}.cu ${bounds})
  string(REGEX MATCH "[(]\"([a-z0-9_]+)\"" _ "${row}")
  string(APPEND listing "${name} ${CMAKE_MATCH_1}\n")
endforeach()
file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/kernels.txt CONTENT "${listing}")
oneflash_write_stand_in_table("${modules}/<name>.so")

get_target_property(libraries oneflash LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "oneflash_kernels|::@")  # the second marks a folder's scope
add_library(oneflash_host SHARED $<TARGET_OBJECTS:oneflash> ${CMAKE_CURRENT_BINARY_DIR}/table.cpp)
target_link_libraries(oneflash_host PRIVATE ${libraries})

# The probes: one module for the emulator, and where there is nvcc a fatbin for each code path.
oneflash_emulated_module(probes probes/probes.cu 60 999)
target_compile_definitions(module_probes PRIVATE OF_PROBED_ARCHITECTURE=90)
if(ONEFLASH_NVCC)
  set(gencode_75 arch=compute_75,code=compute_75)
  set(gencode_80 arch=compute_80,code=compute_80)
  set(gencode_90 arch=compute_90a,code=sm_90a)
  foreach(architecture IN ITEMS 75 80 90)
    set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/probes_sm${architecture}.fatbin)
    add_custom_command(
      OUTPUT ${fatbin}
      COMMAND ${ONEFLASH_NVCC} -std=c++20 --expt-relaxed-constexpr -fatbin -I${PROJECT_SOURCE_DIR}/src
              -gencode=${gencode_${architecture}} -DOF_PROBED_ARCHITECTURE=${architecture}
              -MD -MF ${fatbin}.d -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/probes/probes.cu
      DEPENDS probes/probes.cu
      DEPFILE ${fatbin}.d
      VERBATIM)
    list(APPEND probe_fatbins ${fatbin})
  endforeach()
  add_custom_target(gpu_probes DEPENDS ${probe_fatbins})
endif()
