"""torch's scaled_dot_product_attention on oneflash's kernels, behaving as torch's does.

serving     takes a call, or says why it is torch's
shapes      torch's broadcasting, as our four axes
imitation   what torch's choice of kernel would show: strides and saved tensors
function    oneflash.scaled_dot_product_attention
fused       torch's fused operators, served by us
"""
