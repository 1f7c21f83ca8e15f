# The type is the cache's. The host takes the first row that serves the call.

set(attend KERNEL decode::Attend SOURCE decode/attend.cuh LAYOUT decode::Layout
           LAYOUT_SOURCE decode/layout.h)
set(with_cp_async ${attend} SM 80 999)
set(options ${sequences} ${caches} block_table odd_pages chunk score_mods mask descales
            mixed_types any_layout)

# The limits leave room for a block of the combine beside two of these, so that it can start early.
set(plain DTYPES bf16 f16
          SPECS "head_dim=64 value_dim=64 columns=32 blocks=2"
                "head_dim=128 value_dim=128 columns=16 blocks=2"
          FEATURES window sinks seqused_k block_table odd_pages append)
oneflash_kernels(decode ${with_cp_async} MOST_REGISTERS 216 ${plain})
# Other chips have no room in the wheel for these.
oneflash_kernels(decode ${attend} SM 90 90 MOST_REGISTERS 224 ${plain} varlen_q TAG ragged)
oneflash_kernels(decode ${attend} SM 90 90 MOST_REGISTERS 224 ${plain} mask bias query_bias
                 TAG masks)
oneflash_kernels(decode ${with_cp_async} DTYPES bf16 f16 FEATURES ${options} TAG options SPECS
  "head_dim=64 value_dim=64 columns=32 blocks=2"
  "head_dim=128 value_dim=128 columns=16 blocks=2"
  "head_dim=256 value_dim=256 columns=16 slice=128 blocks=2")
oneflash_kernels(decode ${with_cp_async} DTYPES e4m3 FEATURES ${options} fp8 TAG options SPECS
  "head_dim=64 value_dim=64 columns=32 stages=3 blocks=2"
  "head_dim=128 value_dim=128 columns=32 blocks=2"
  "head_dim=256 value_dim=256 columns=32 slice=128 blocks=2")
oneflash_kernels(decode_mla ${with_cp_async} DTYPES bf16 f16 FEATURES ${options} qv SPECS
  "head_dim=64 value_dim=512 columns=16 slice=128 stages=3 blocks=2")

# Before Ampere a warp waits for its loads, so it has one stage, and other warps work meanwhile.
oneflash_kernels(decode ${attend} SM 75 75 DTYPES f16 FEATURES ${options} TAG options SPECS
  "head_dim=64 value_dim=64 columns=32 stages=1"
  "head_dim=128 value_dim=128 columns=16 stages=1"
  "head_dim=256 value_dim=256 columns=16 slice=128 stages=1")

# Each of these fits the 48 KB of Pascal.
set(by_fma simt_decode ${attend} SM 60 75 TAG options FEATURES ${options})
oneflash_kernels(${by_fma} DTYPES bf16 f16 SPECS
  "fma=1 head_dim=64 value_dim=64 columns=32 stages=1"
  "fma=1 head_dim=128 value_dim=128 columns=16 stages=1"
  "fma=1 head_dim=256 value_dim=256 columns=16 slice=64 stages=1")
oneflash_kernels(${by_fma} DTYPES f32 SPECS
  "fma=1 head_dim=64 value_dim=64 columns=16 stages=1"
  "fma=1 head_dim=128 value_dim=128 columns=8 stages=1"
  "fma=1 head_dim=256 value_dim=256 columns=8 slice=64 stages=1")
oneflash_kernels(${by_fma} fp8 DTYPES e4m3 SPECS
  "fma=1 head_dim=128 value_dim=128 columns=16 stages=1"
  "fma=1 head_dim=256 value_dim=256 columns=16 slice=64 stages=1")

set(combine KERNEL decode::CombineSplits SOURCE decode/combine.cuh LAYOUT decode::CombineLayout
            LAYOUT_SOURCE decode/layout.h)
oneflash_kernels(decode_plain_combine ${combine} SM 80 999 DTYPES bf16 f16 FEATURES sinks)
oneflash_kernels(decode_small_combine ${combine} SM 90 90 DTYPES bf16 f16 MOST_REGISTERS 64
                 FEATURES sinks varlen_q)
oneflash_kernels(decode_combine ${combine} SM 60 999 FEATURES ${options})
