"""Makes oneflash known to torch, as soon as both are imported. None of it changes a result."""

from oneflash import _repeats
from oneflash._torch import block_masks, operators, repeats  # noqa: F401  # saved programs name them
from oneflash._torch.flex import schemas  # noqa: F401
from oneflash._torch.sdpa import function, fused  # noqa: F401

_repeats.on_torch = repeats.call
block_masks.register()
fused.register()
