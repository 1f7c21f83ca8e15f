target_sources(oneflash PRIVATE
  append.cpp backward.cpp bias_gradient.cpp dropout_mask.cpp forward.cpp instruction_set.cpp
  key_gradient.cpp merge.cpp openmp.cpp rows.cpp scores.cpp tangent.cpp thread_count.cpp
  thread_pool.cpp unused_rows.cpp)

# Compiles simd/ once more, with the given flags, as oneflash::cpu::<name>::kKernels.
function(oneflash_add_instruction_set name)
  add_library(oneflash_cpu_${name} OBJECT simd/kernels.cpp)
  target_link_libraries(oneflash_cpu_${name} PRIVATE oneflash_settings)
  target_compile_definitions(oneflash_cpu_${name} PRIVATE ONEFLASH_ISA=${name})
  target_compile_options(oneflash_cpu_${name} PRIVATE -ffp-contract=fast ${ARGN})
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC cannot align the Windows stack past 16 bytes, yet spills vectors as if it had.
    target_compile_options(oneflash_cpu_${name} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
  target_link_libraries(oneflash PRIVATE oneflash_cpu_${name})
endfunction()

oneflash_add_instruction_set(baseline)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ONEFLASH_X86_64)
if(ONEFLASH_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # Clang 18 to 20 take 512-bit vectors for a feature of their own, and zig leaves it off.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^(18|19|20)[.]")
    list(APPEND avx512 -mevex512)
  endif()
  oneflash_add_instruction_set(avx2 ${avx2})
  oneflash_add_instruction_set(avx512 ${avx512})
  oneflash_add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  if(LINUX)
    oneflash_add_instruction_set(amx ${avx512} -mavx512bf16 -DONEFLASH_AMX_UNIT=AmxUnit)
  endif()
endif()
