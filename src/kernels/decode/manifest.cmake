# The type is the cache's. The host takes the first row that holds the call's head sizes, and that has
# `options` if the call is not plain: see for_each_plain_fact.

function(_oneflash_decode_rows dtypes)
  oneflash_kernels(decode KERNEL decode::Attend SOURCE decode/attend.cuh LAYOUT decode::Layout
                   LAYOUT_SOURCE decode/layout.h SM 80 999 DTYPES ${dtypes} SPECS ${ARGN})
endfunction()

# The limit leaves room for a block of the join beside two of these, so that it can start early.
_oneflash_decode_rows("bf16;f16"
  "head_dim=64 value_dim=64 columns=32 blocks=2"
  "head_dim=128 value_dim=128 columns=16 blocks=2"
  MOST_REGISTERS 216)
_oneflash_decode_rows("bf16;f16"
  "head_dim=64 value_dim=64 columns=32 blocks=2 options=1"
  "head_dim=128 value_dim=128 columns=16 blocks=2 options=1"
  "head_dim=256 value_dim=256 columns=16 slice=128 blocks=2 options=1"
  "head_dim=64 value_dim=512 columns=16 slice=128 stages=3 latent=1 blocks=2 options=1")
_oneflash_decode_rows(e4m3
  "head_dim=64 value_dim=64 columns=32 stages=3 blocks=2 options=1"
  "head_dim=128 value_dim=128 columns=32 blocks=2 options=1"
  "head_dim=256 value_dim=256 columns=32 slice=128 blocks=2 options=1")

set(join KERNEL decode::JoinParts SOURCE decode/join.cuh LAYOUT decode::JoinLayout
         LAYOUT_SOURCE decode/layout.h SM 80 999)
oneflash_kernels(decode_plain_join ${join} DTYPES bf16 f16)
oneflash_kernels(decode_join ${join} SPECS "options=1")
