"""flex_attention without a compiler.

function     checks the arguments, and `routes` picks among the following
tracing      turns score_mod and mask_mod into an `expression`, which `evaluation` computes
forms        recognises the score functions that the kernels have
masks        turns torch's BlockMask into a window or tiles, which `mask_cache` keeps
passes       runs a call in the `kernels`, or else in `chunks` of torch's operations
operators    are those passes for tracers, with the expressions as text
compiling    gets calls out of torch.compile
override     is activate("flex")
"""
