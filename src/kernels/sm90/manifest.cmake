function(_oneflash_sm90_kernels family kernel source)
  oneflash_kernels(${family} KERNEL sm90::${kernel} SOURCE sm90/${source}.cuh LAYOUT sm90::Layout
                   LAYOUT_SOURCE sm90/layout.h SM 90 90 HOT DTYPES bf16 f16 SPECS ${ARGN})
endfunction()

_oneflash_sm90_kernels(sm90_forward Forward forward
  "head_dim=64 value_dim=64 rows=192 columns=128 stages=4 resident_stages=3"
  "head_dim=80 value_dim=80 rows=192 columns=96 stages=3 second_stages=2 resident_stages=2"
  "head_dim=128 value_dim=128 rows=128 columns=128 stages=3 second_stages=2 resident_stages=2 register_operands=1"
  "head_dim=256 value_dim=256 rows=128 columns=80"
  "head_dim=64 value_dim=64 rows=128 columns=128 stages=4 resident_stages=2 options=1"
  "head_dim=128 value_dim=128 rows=128 columns=128 resident_stages=2 options=1"
  "head_dim=256 value_dim=256 rows=128 columns=64 stages=3 second_stages=2 options=1")

_oneflash_sm90_kernels(sm90_backward Backward backward
  "dq=1 head_dim=64 value_dim=64 rows=128 columns=128 stages=4 resident_stages=2 register_operands=2"
  "dq=1 head_dim=128 value_dim=128 rows=128 columns=128 stages=3 second_stages=2"
  "dq=1 head_dim=256 value_dim=256 rows=128 columns=64 second_stages=1"
  "dk=1 dv=1 head_dim=64 value_dim=64 rows=128 columns=128 stages=4 resident_stages=2 registers=240 prefetch=4"
  "dk=1 dv=1 head_dim=128 value_dim=128 rows=128 columns=64 stages=3 resident_stages=2 registers=240"
  "dk=1 head_dim=256 value_dim=256 rows=128 columns=64 second_stages=1 registers=240"
  "dv=1 head_dim=256 value_dim=256 rows=128 columns=64 stages=3 second_stages=2"
  "dq=1 head_dim=64 value_dim=64 rows=128 columns=64 stages=4 resident_stages=2 options=1"
  "dq=1 head_dim=128 value_dim=128 rows=128 columns=64 stages=3 resident_stages=2 options=1"
  "dq=1 head_dim=256 value_dim=256 rows=128 columns=32 stages=3 options=1"
  "dk=1 dv=1 head_dim=64 value_dim=64 rows=128 columns=64 stages=4 resident_stages=2 options=1"
  "dk=1 dv=1 head_dim=128 value_dim=128 rows=128 columns=64 stages=3 resident_stages=2 options=1 registers=240 prefetch=4"
  "dk=1 head_dim=256 value_dim=256 rows=128 columns=32 stages=3 options=1"
  "dv=1 head_dim=256 value_dim=256 rows=128 columns=64 stages=3 second_stages=2 options=1")
