"""What oneflash.jax is made of, from the outside in.

derivative  checks a call as it is traced, and ties the two passes together for jax.grad
transforms  a pass under vmap and sharding
primitive   a pass on one device: its types, and the call of the library's XLA handler
passes      describes a pass, and packs it
"""
