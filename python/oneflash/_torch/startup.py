"""Makes oneflash known to torch, as soon as both are imported. None of it changes a result."""

import torch

from oneflash import _imports, _repeats
from oneflash._torch import block_masks, operators, repeats  # noqa: F401  # saved programs name them
from oneflash._torch.flex import schemas  # noqa: F401
from oneflash._torch.sdpa import function, fused  # noqa: F401

_imports.known_torch = torch
_repeats.on_torch = repeats.call
block_masks.register()
fused.register()
