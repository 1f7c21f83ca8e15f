function(_oneflash_wgmma_kernels family kernel source layout)
  oneflash_kernels(${family} KERNEL wgmma::${kernel} SOURCE wgmma/${source}.cuh LAYOUT ${layout}
                   LAYOUT_SOURCE wgmma/layout.h SM 90 90 DTYPES bf16 f16
                   FEATURES ${sequences} ${ARGN})
endfunction()

set(small "rows=64 columns=64 warps=4")
_oneflash_wgmma_kernels(wgmma_forward Forward attention blockwise::ResidentLayout
                        HOT FEATURES block_mask TAG fine SPECS
  "head_dim=64 value_dim=64 ${small} blocks=3"
  "head_dim=128 value_dim=128 ${small} blocks=3")
_oneflash_wgmma_kernels(wgmma_forward Tangent attention blockwise::ResidentLayout
                        FEATURES tangents TAG tangents SPECS
  "head_dim=64 value_dim=64 ${small} blocks=2"
  "head_dim=128 value_dim=128 ${small} blocks=2")
_oneflash_wgmma_kernels(wgmma_forward Tangent attention blockwise::ResidentLayout
                        FEATURES score_mods ${masks} tangents TAG options_tangents SPECS
  "head_dim=128 value_dim=128 rows=64 columns=32 warps=4 blocks=2")

set(d512 "head_dim=512 value_dim=512 rows=64 warps=12")
set(d576 "head_dim=576 value_dim=512 rows=64 warps=12")
set(forward_only chunk ${caches} block_table odd_pages qv)
_oneflash_wgmma_kernels(wgmma_wide_forward WideForward wide_forward wgmma::WideLayout
                        HOT FEATURES ${forward_only} SPECS
  "${d512} columns=64 split_kv=1"
  "${d576} columns=64 split_kv=1")
_oneflash_wgmma_kernels(wgmma_wide_forward WideForward wide_forward wgmma::WideLayout
                        HOT FEATURES ${forward_only} indices TAG indices SPECS
  "${d512} columns=64"
  "${d576} columns=64")
_oneflash_wgmma_kernels(wgmma_wide_backward WideBackward wide_backward wgmma::WideLayout
                        HOT FEATURES chunk deterministic mean_key SPECS
  "${d512} columns=32 dq=1"
  "${d576} columns=32 dq=1")
_oneflash_wgmma_kernels(wgmma_wide_backward WideBackward wide_backward wgmma::WideLayout
                        HOT FEATURES chunk SPECS
  "${d512} columns=32 dk=1"
  "${d576} columns=32 dk=1"
  "${d512} columns=64 dv=1"
  "${d576} columns=32 dv=1")
_oneflash_wgmma_kernels(wgmma_wide_backward WideBackward wide_backward wgmma::WideLayout
                        HOT FEATURES chunk indices TAG indices SPECS
  "${d512} columns=32 dq=1"
  "${d576} columns=32 dq=1")
