# Every kernel fits the 48 KB of Pascal. The host takes the one that needs the fewest slices.
function(_oneflash_simt_kernels family kernel source features)
  cmake_parse_arguments(PARSE_ARGV 4 row "" UP_TO "")
  if(NOT row_UP_TO)
    set(row_UP_TO 999)
  endif()
  list(TRANSFORM row_UNPARSED_ARGUMENTS PREPEND "columns=64 " OUTPUT_VARIABLE specs)
  oneflash_kernels(${family} KERNEL simt::${kernel} SOURCE simt/${source}.cuh
                   LAYOUT blockwise::PanelLayout LAYOUT_SOURCE blockwise/layout.h
                   SM 60 ${row_UP_TO} AMPERE DTYPES f32 SPECS ${specs}
                   FEATURES ${sequences} score_mods ${masks} any_layout ${features})
endfunction()

set(forward_only ${caches} block_table odd_pages qv fp8 mixed_types descales)
_oneflash_simt_kernels(simt_forward Forward attention "${forward_only}"
  "rows=128 warps=4 slice=64"
  "rows=128 warps=8 slice=128")
_oneflash_simt_kernels(simt_max_scores MaxScores attention "${forward_only};max_scores"
  "rows=64 warps=4")

function(_oneflash_simt_backward slice greatest)
  _oneflash_simt_kernels(simt_backward Backward attention "deterministic;center_keys;mean_key"
    UP_TO ${greatest} "dq=1 rows=64 warps=4 slice=${slice}")
  _oneflash_simt_kernels(simt_backward Backward attention ""
    UP_TO ${greatest} "dk=1 dv=1 rows=64 warps=4 slice=${slice}")
endfunction()
_oneflash_simt_backward(64 75)  # later chips have mma
_oneflash_simt_backward(128 999)

_oneflash_simt_kernels(simt_forward Tangent attention "tangents;TAG;tangents" "rows=64 warps=4 slice=64")

set(indices indices TAG indices)
_oneflash_simt_kernels(simt_forward Forward attention "${forward_only};${indices}"
  "rows=64 warps=4 slice=128")
_oneflash_simt_kernels(simt_max_scores MaxScores attention "${forward_only};max_scores;${indices}"
  "rows=64 warps=4")
_oneflash_simt_kernels(simt_backward Backward attention "deterministic;center_keys;${indices}"
  "dq=1 rows=64 warps=4 slice=128"
  "dk=1 dv=1 rows=64 warps=4 slice=64")

_oneflash_simt_kernels(simt_bias_gradient BiasGradient bias_gradient
  "deterministic;center_keys;dbias;exact_dbias"
  "dq=1 rows=64 warps=4")

oneflash_kernels(simt_renormalise KERNEL simt::Renormalise SOURCE simt/renormalise.cuh
                 LAYOUT blockwise::PanelLayout LAYOUT_SOURCE blockwise/layout.h SM 60 999 DTYPES f32
                 FEATURES ${sequences} score_mods ${masks} any_layout
                 SPECS "columns=64 rows=64 warps=4")
