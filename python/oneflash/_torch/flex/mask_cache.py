"""Keeps a mask's conversion while the mask lives, and uses it while its tensors are unchanged.

A tensor is unchanged if it is the same object at the same version. Compiled code reuses its own
buffers without advancing their versions, so there it must also have the same origin: the name of
its value in the graph. Where any of that fails, its contents are compared with a copy.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oneflash._torch.arrays import TORCH
from oneflash._torch.flex.expression import steps_of
from oneflash._torch.flex.masks import FlexMask, KernelMask, Shape, convert

OUTSIDE, UNKNOWN = "-", "?"  # origins: not made by compiled code; not to be trusted
_MOST_COPIED = 1 << 24  # elements
_MOST_FOR_A_MASK = 4


def _stamp(tensor: Tensor, origin: str) -> Any:
    if origin == UNKNOWN or tensor.is_inference():  # those have no version
        return None
    return origin, tensor._version, tensor.data_ptr()


class _Witness:
    def __init__(self, tensor: Tensor, origin: str) -> None:
        self.seen = weakref.ref(tensor), _stamp(tensor, origin)
        self.copy = tensor.detach().clone() if tensor.numel() <= _MOST_COPIED else None

    def confirms(self, tensor: Tensor, origin: str) -> bool:
        (known, then), now, copy = self.seen, _stamp(tensor, origin), self.copy
        if known() is tensor and now is not None and now == then:
            return True
        if copy is None or (copy.dtype, copy.device) != (tensor.dtype, tensor.device):
            return False
        is_equal = torch.equal(copy, tensor)
        if is_equal:
            self.seen = weakref.ref(tensor), now
        return is_equal


_kept = WeakIdKeyDictionary()


def converted(mask: FlexMask, shape: Shape) -> KernelMask:
    # A CUDA graph must follow what its tensors hold at each replay.
    if mask.is_only_blocks or (mask.lists[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return convert(mask, shape, may_wait=False)
    tensors = [*mask.lists, *mask.mask_mod.captured]
    origins = mask.origins or [OUTSIDE] * len(tensors)
    stream = TORCH.device(mask.lists[0])[2]
    key = steps_of(mask.mask_mod.root), shape, tuple(mask.block_size), len(mask.lists), stream
    entries = _kept.get(mask.lists[1], {})
    result: KernelMask
    if key in entries:
        witnesses, result = entries[key]
        if all(map(_Witness.confirms, witnesses, tensors, origins)):
            return result
    result = convert(mask, shape, may_wait=True)
    others = [entry for entry in entries.items() if entry[0] != key][1 - _MOST_FOR_A_MASK :]
    _kept[mask.lists[1]] = dict([*others, (key, (list(map(_Witness, tensors, origins)), result))])
    return result
