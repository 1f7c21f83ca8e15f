# Every kernel fits the 48 KB of Pascal. The host takes the first whose slice holds the whole result,
# or else the last.
function(_oneflash_simt_kernels family kernel source)
  list(TRANSFORM ARGN PREPEND "columns=64 options=1 any_layout=1 " OUTPUT_VARIABLE specs)
  oneflash_kernels(${family} KERNEL simt::${kernel} SOURCE simt/${source}.cuh
                   LAYOUT blockwise::PanelLayout LAYOUT_SOURCE blockwise/layout.h
                   SM 61 999 AMPERE DTYPES f32 SPECS ${specs})
endfunction()

_oneflash_simt_kernels(simt_forward Forward attention
  "rows=128 warps=4 slice=64"
  "rows=128 warps=8 slice=128")

_oneflash_simt_kernels(simt_backward Backward attention
  "dq=1 rows=64 warps=4 slice=64"
  "dq=1 rows=64 warps=4 slice=128"
  "dk=1 dv=1 rows=64 warps=4 slice=64"
  "dk=1 dv=1 rows=64 warps=4 slice=128")

_oneflash_simt_kernels(simt_bias_gradient BiasGradient bias_gradient "dq=1 rows=64 warps=4")
