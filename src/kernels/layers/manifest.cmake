function(_oneflash_layer_kernel family kernel layout source)
  oneflash_kernels(${family} KERNEL layers::${kernel} SOURCE layers/${source}.cuh
                   LAYOUT layers::${layout} LAYOUT_SOURCE layers/layout.h SM 60 999 AMPERE ${ARGN})
endfunction()

_oneflash_layer_kernel(rotary                 Rotary               RotaryLayout       rotary)
_oneflash_layer_kernel(cross_entropy          CrossEntropy         CrossEntropyLayout cross_entropy)
_oneflash_layer_kernel(cross_entropy_gradient CrossEntropyBackward CrossEntropyLayout cross_entropy)
_oneflash_layer_kernel(layer_norm             Norm                 NormLayout         norm)
_oneflash_layer_kernel(layer_norm_gradient    NormBackward         NormBackwardLayout norm)
