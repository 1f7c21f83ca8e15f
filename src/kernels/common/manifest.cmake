function(_oneflash_common_kernel family kernel layout source)
  oneflash_kernels(${family} KERNEL common::${kernel} SOURCE common/${source}.cuh
                   LAYOUT common::${layout} LAYOUT_SOURCE common/params.h SM 61 999)
endfunction()

_oneflash_common_kernel(prepare       Prepare       PrepareLayout  prepare)
_oneflash_common_kernel(copy          Copy          PlainLayout    copy)
_oneflash_common_kernel(convert       Convert       PlainLayout    copy)
_oneflash_common_kernel(delta         Delta         PortionLayout  delta)
_oneflash_common_kernel(sink_gradient SinkGradient  ReducingLayout delta)
_oneflash_common_kernel(append        AppendToCache PlainLayout    append)
_oneflash_common_kernel(merge         Merge         PlainLayout    merge)
_oneflash_common_kernel(mask_tiles    MaskTiles     ReducingLayout masks)
_oneflash_common_kernel(dropout_mask  DropoutMask   PlainLayout    masks)
