# Within a family, rows go by rising head size: a call gets the first size that holds it.

# FEATURES add to those of every row.
function(_oneflash_sm90_kernels family kernel source)
  oneflash_kernels(${family} KERNEL sm90::${kernel} SOURCE sm90/${source}.cuh LAYOUT sm90::Layout
                   LAYOUT_SOURCE sm90/layout.h SM 90 90 HOT DTYPES bf16 f16
                   FEATURES ${sequences} ${ARGN})
endfunction()

foreach(size IN ITEMS 32 48 64 80 96 128 192 256)
  set(d${size} "head_dim=${size} value_dim=${size}")
endforeach()
set(d192v128 "head_dim=192 value_dim=128")

set(split split_kv=1)
_oneflash_sm90_kernels(sm90_forward Forward forward FEATURES ${caches} block_table SPECS
  "${d32} ${split} rows=192 columns=128 stages=4 resident_stages=3"
  "${d48} ${split} rows=192 columns=128 stages=4 resident_stages=3"
  "${d48} ${split} rows=128 columns=128 stages=4 resident_stages=3 register_operands=1"
  "${d64} ${split} rows=192 columns=128 stages=4 resident_stages=3"
  "${d64} ${split} rows=128 columns=128 stages=4 resident_stages=3 register_operands=1"
  "${d80} ${split} rows=192 columns=96 stages=3 vdo_stages=2 resident_stages=2"
  "${d80} ${split} rows=128 columns=128 stages=3 vdo_stages=2 resident_stages=2 register_operands=1"
  "${d96} ${split} rows=192 columns=96 stages=3 vdo_stages=2 resident_stages=2"
  "${d96} ${split} rows=128 columns=128 stages=3 vdo_stages=2 resident_stages=2 register_operands=1"
  "${d128} ${split} rows=128 columns=128 stages=3 vdo_stages=2 resident_stages=2"
  "${d128} ${split} rows=192 columns=80 stages=3 resident_stages=2"
  "${d192v128} ${split} rows=128 columns=128"
  "${d192} ${split} rows=128 columns=96"
  "${d256} ${split} rows=128 columns=80")
_oneflash_sm90_kernels(sm90_forward Forward forward TAG masks
                       FEATURES ${caches} block_table mask block_mask SPECS
  "${d64} ${split} rows=128 columns=128 stages=4 resident_stages=3 register_operands=1"
  "${d128} ${split} rows=128 columns=128 stages=3 vdo_stages=2 resident_stages=2")
# For encoders' padding. The rows for masks would lose 4% to its code.
_oneflash_sm90_kernels(sm90_forward Forward forward TAG key_bias FEATURES block_mask bias SPECS
  "${d64} ${split} rows=128 columns=128 stages=4 resident_stages=3 register_operands=1")
_oneflash_sm90_kernels(sm90_forward Forward forward TAG options
                       FEATURES ${caches} block_table score_mods ${masks} SPECS
  "${d64} ${split} rows=128 columns=128 stages=4 resident_stages=2")
# A third warpgroup hides the tanh.
_oneflash_sm90_kernels(sm90_forward Forward forward TAG softcap
                       FEATURES ${caches} block_table softcap SPECS
  "${d128} ${split} rows=192 columns=80 stages=3 resident_stages=2")
_oneflash_sm90_kernels(sm90_forward Forward forward TAG options
                       FEATURES ${caches} block_table score_mods ${masks} SPECS
  "${d128} ${split} rows=128 columns=128 resident_stages=2"
  "${d64} ${split} rows=128 columns=128 stages=3 resident_stages=2 streams_bias=1"
  "${d128} ${split} rows=128 columns=64 stages=3 resident_stages=2 register_operands=1 streams_bias=1"
  "${d256} ${split} rows=128 columns=64 stages=3 vdo_stages=2")
_oneflash_sm90_kernels(sm90_gather Forward forward FEATURES ${caches} block_table odd_pages SPECS
  "${d64} ${split} rows=192 columns=128 stages=4 resident_stages=3"
  "${d64} ${split} rows=128 columns=128 stages=4 resident_stages=3 register_operands=1"
  "${d128} ${split} rows=128 columns=128 stages=3"
  "${d256} ${split} rows=128 columns=64 stages=3 vdo_stages=2")

# Pages and a batch index would make it copy the whole of the cache's V, whatever part is in use.
oneflash_kernels(sm90_forward KERNEL sm90::Forward SOURCE sm90/forward.cuh LAYOUT sm90::Layout
                 LAYOUT_SOURCE sm90/layout.h SM 90 90 HOT DTYPES e4m3
                 FEATURES ${sequences} ${appended} cache_leftpad fp8 descales SPECS
  "${d64} rows=192 columns=128 stages=4 resident_stages=3"
  "${d128} rows=192 columns=80 stages=4 resident_stages=2"
  "${d256} rows=128 columns=128 registers=240 promotion_blocks=8")
oneflash_kernels(sm90_widen_values KERNEL sm90::WidenValues SOURCE sm90/fp8_values.cuh
                 LAYOUT common::PortionLayout LAYOUT_SOURCE common/params.h SM 90 90)
oneflash_kernels(sm90_transpose_values KERNEL sm90::TransposeValues SOURCE sm90/fp8_values.cuh
                 LAYOUT common::PortionLayout LAYOUT_SOURCE common/params.h SM 90 90)

set(dq "dq=1 rows=128")
set(dk "dk=1 rows=128")
set(dv "dv=1 rows=128")
set(dkv "dk=1 dv=1 rows=128 registers=240")
_oneflash_sm90_kernels(sm90_backward Backward backward FEATURES deterministic mean_key SPECS
  "${d48} ${dq} columns=128 stages=4 resident_stages=2 register_operands=2"
  "${d48} dq=1 rows=192 columns=96 stages=4 resident_stages=2"
  "${d64} ${dq} columns=128 stages=4 resident_stages=2 register_operands=2"
  "${d64} dq=1 rows=192 columns=96 stages=4 resident_stages=2"
  "${d80} ${dq} columns=128 stages=3 vdo_stages=2"
  "${d96} ${dq} columns=128 stages=3 vdo_stages=2"
  "${d128} ${dq} columns=128 stages=3 vdo_stages=2"
  "${d192v128} ${dq} columns=64 stages=3"
  "${d192} ${dq} columns=64 stages=3 vdo_stages=2"
  "${d256} ${dq} columns=64 vdo_stages=1")
_oneflash_sm90_kernels(sm90_backward Backward backward SPECS
  "${d48} ${dkv} columns=128 stages=4 resident_stages=2 overlap=1 prefetch=4"
  "${d64} ${dkv} columns=128 stages=4 resident_stages=2 overlap=1 prefetch=4"
  "${d80} ${dkv} columns=64 stages=3 resident_stages=2"
  "${d96} ${dkv} columns=64 stages=3 resident_stages=2"
  "${d128} ${dkv} columns=64 stages=3 resident_stages=2"
  "${d192v128} ${dkv} columns=48 stages=3 prefetch=2")
_oneflash_sm90_kernels(sm90_backward PairedBackward paired_backward SPECS
  "${d192} ${dkv} columns=64 stages=3 vdo_stages=2 paired=1"
  "${d256} ${dkv} columns=64 paired=1")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG masks
                       FEATURES mask block_mask deterministic SPECS
  "${d64} ${dq} columns=128 stages=4 resident_stages=2 register_operands=2"
  "${d128} ${dq} columns=128 stages=3 vdo_stages=2")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG masks FEATURES mask block_mask SPECS
  "${d64} ${dkv} columns=128 stages=4 resident_stages=2 overlap=1 prefetch=4"
  "${d128} ${dkv} columns=64 stages=3 resident_stages=2")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG key_bias
                       FEATURES block_mask bias deterministic SPECS
  "${d64} ${dq} columns=128 stages=4 resident_stages=2 register_operands=2")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG key_bias FEATURES block_mask bias SPECS
  "${d64} dk=1 dv=1 rows=128 columns=64 stages=4 resident_stages=2 overlap=1")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG options
                       FEATURES score_mods ${masks} deterministic center_keys dbias diagonal_dbias
                       mean_key SPECS
  "${d64} ${dq} columns=64 stages=4 resident_stages=2"
  "${d128} ${dq} columns=64 stages=3 resident_stages=2"
  "${d64} ${dq} columns=64 stages=4 resident_stages=2 streams_bias=1"
  "${d128} ${dq} columns=64 stages=3 streams_bias=1"
  "${d256} ${dq} columns=32 stages=3")
_oneflash_sm90_kernels(sm90_backward Backward backward TAG options
                       FEATURES score_mods ${masks} SPECS
  "${d64} dk=1 dv=1 rows=128 columns=64 stages=4 resident_stages=2"
  "${d128} ${dkv} columns=64 stages=3 resident_stages=2 prefetch=4"
  "${d64} dk=1 dv=1 rows=128 columns=64 stages=4 resident_stages=2 streams_bias=1"
  "${d128} ${dkv} columns=64 stages=3 prefetch=4 streams_bias=1"
  "${d256} ${dk} columns=32 stages=3"
  "${d256} ${dv} columns=64 stages=3 vdo_stages=2")

_oneflash_sm90_kernels(sm90_fused FusedBackward fused_backward FEATURES mean_key SPECS
  "${d48} ${dkv} adds_dq=1 columns=128 stages=3 vdo_stages=2 prefetch=2 register_operands=1"
  "${d64} ${dkv} adds_dq=1 columns=128 stages=3 vdo_stages=2 prefetch=2"
  "${d80} ${dkv} adds_dq=1 columns=64 stages=3 register_operands=2"
  "${d96} ${dkv} adds_dq=1 columns=64 stages=3 register_operands=1"
  "${d128} ${dkv} adds_dq=1 columns=64 stages=3")
# It has no registers for all of the options at once.
_oneflash_sm90_kernels(sm90_fused FusedBackward fused_backward TAG softcap FEATURES softcap SPECS
  "${d128} ${dkv} adds_dq=1 columns=64 stages=3 prefetch=2")
_oneflash_sm90_kernels(sm90_fused FusedBackward fused_backward TAG options
                       FEATURES ${masks} mean_key SPECS
  "${d128} ${dkv} adds_dq=1 columns=64 stages=3 prefetch=2")

oneflash_kernels(sm90_gqa_reduce KERNEL sm90::GqaReduce SOURCE sm90/gqa_reduce.cuh
                 LAYOUT sm90::GqaReduceLayout LAYOUT_SOURCE sm90/layout.h SM 90 90 DTYPES bf16 f16)
