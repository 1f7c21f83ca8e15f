"""A mask that takes linear memory, yet passes for the (batch, 1, queries, keys) tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_PARTS = ("extent", "shown_keys", "starts", "ends", "offsets")
_COPY = torch.ops.aten._to_copy.default
_ALIASING = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


class Band(NamedTuple):
    """oneflash's arguments of the same names. A window's side is -1 for no bound."""

    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False


class CompactMask(Tensor):
    """Model code may slice a mask, add to it or write into it: any operator makes it dense first.

    Of a floating type it is additive, as "eager"'s masks are.
    """

    band: Band
    extent: Tensor  # empty, (batch, 0, queries, keys): a compiler learns the sizes from it
    shown_keys: Tensor | None  # bool (batch, 1, 1, keys)
    starts: Tensor | None  # (batch,): where shown_keys begin, if they run to the end
    ends: Tensor | None  # (batch,): where they end, if they run from the start
    offsets: Tensor | None  # of documents, over the tokens of the whole batch
    _dense: list[Tensor]  # shared with aliases, and empty until it is needed
    _came_edited: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[CompactMask], band: Band, extent: Tensor, **parts: Tensor | None
    ) -> CompactMask:
        shape = (extent.shape[0], 1, *extent.shape[2:])
        with torch.inference_mode(False):  # an inference tensor would not count its edits
            mask: CompactMask = Tensor._make_wrapper_subclass(
                cls, shape, dtype=extent.dtype, device=extent.device
            )
        mask.band, mask.extent = band, extent
        mask.shown_keys, mask.offsets = parts.get("shown_keys"), parts.get("offsets")
        mask.starts, mask.ends = parts.get("starts"), parts.get("ends")
        mask._dense, mask._came_edited = [], False
        return mask

    @property
    def is_edited(self) -> bool:
        """Whether it was written to, itself or through a view. Only its dense form then holds."""
        return self._came_edited or self._version > 0

    @property
    def is_full_or_causal(self) -> bool:
        return self.shown_keys is None and self.offsets is None and self.band.window is None

    @property
    def dense(self) -> Tensor:
        if not self._dense:
            with torch.inference_mode(False):
                self._dense.append(self._expand())
        return self._dense[0]

    def _expand(self) -> Tensor:
        batch, _, queries, keys = self.shape
        band, device = self.band, self.device
        visible = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device)
        shift = 0 if band.top_left else keys - queries
        left, right = band.window or (-1, -1)
        if band.causal or right >= 0:
            visible = visible.tril(shift + (0 if band.causal else right))
        if left >= 0:
            visible = visible.triu(shift - left)
        if self.shown_keys is not None:
            visible = visible & self.shown_keys
        if self.offsets is not None:
            tokens = torch.arange(batch * keys, device=device).view(batch, 1, 1, keys)
            documents = torch.searchsorted(self.offsets, tokens, right=True)
            visible = visible & (documents == documents.mT)
        if self.dtype == torch.bool:
            return visible
        return self.extent.new_zeros(self.shape).masked_fill(~visible, torch.finfo(self.dtype).min)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        mask = arguments[0]
        if function is _COPY and not mask.is_edited:  # as to a layer on another GPU
            extent = function(mask.extent, **(named or {}))
            if extent.dtype == mask.dtype:
                parts = {name: getattr(mask, name) for name in _PARTS[1:]}
                moved = tree_map_only(Tensor, lambda part: part.to(extent.device), parts)
                return CompactMask(mask.band, extent, **moved)
        if function in _ALIASING:  # as by checkpointing, whose second pass must match its first
            alias = CompactMask(mask.band, **{name: getattr(mask, name) for name in _PARTS})
            alias._dense, alias._came_edited = mask._dense, mask._came_edited
            return alias
        arguments, named = tree_map_only(cls, lambda mask: mask.dense, (arguments, named or {}))
        return function(*arguments, **named)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Band, bool]]:
        if self.is_edited:
            return ["extent", "dense"], (self.band, True)
        return [name for name in _PARTS if getattr(self, name) is not None], (self.band, False)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], facts: tuple[Band, bool], *_: object
    ) -> CompactMask:
        mask = CompactMask(facts[0], **parts)
        if facts[1]:
            mask._dense, mask._came_edited = [parts["dense"]], True
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask(shape={tuple(self.shape)}, dtype={self.dtype}, {self.band})"
