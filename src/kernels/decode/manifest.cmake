# The type is the cache's. The host takes the first row that serves the call.

set(attend KERNEL decode::Attend SOURCE decode/attend.cuh LAYOUT decode::Layout
           LAYOUT_SOURCE decode/layout.h SM 80 999)
set(options ${sequences} ${caches} block_table odd_pages chunk score_mods mask descales
            mixed_types any_layout)

# The limit leaves room for a block of the combine beside two of these, so that it can start early.
oneflash_kernels(decode ${attend} DTYPES bf16 f16 MOST_REGISTERS 216
                 FEATURES window sinks seqused_k block_table odd_pages append SPECS
  "head_dim=64 value_dim=64 columns=32 blocks=2"
  "head_dim=128 value_dim=128 columns=16 blocks=2")
oneflash_kernels(decode ${attend} DTYPES bf16 f16 FEATURES ${options} TAG options SPECS
  "head_dim=64 value_dim=64 columns=32 blocks=2"
  "head_dim=128 value_dim=128 columns=16 blocks=2"
  "head_dim=256 value_dim=256 columns=16 slice=128 blocks=2")
oneflash_kernels(decode ${attend} DTYPES e4m3 FEATURES ${options} fp8 TAG options SPECS
  "head_dim=64 value_dim=64 columns=32 stages=3 blocks=2"
  "head_dim=128 value_dim=128 columns=32 blocks=2"
  "head_dim=256 value_dim=256 columns=32 slice=128 blocks=2")
oneflash_kernels(decode_mla ${attend} DTYPES bf16 f16 FEATURES ${options} qv SPECS
  "head_dim=64 value_dim=512 columns=16 slice=128 stages=3 blocks=2")

set(combine KERNEL decode::CombineSplits SOURCE decode/combine.cuh LAYOUT decode::CombineLayout
         LAYOUT_SOURCE decode/layout.h SM 80 999)
oneflash_kernels(decode_plain_combine ${combine} DTYPES bf16 f16 FEATURES sinks)
oneflash_kernels(decode_combine ${combine} FEATURES ${options})
