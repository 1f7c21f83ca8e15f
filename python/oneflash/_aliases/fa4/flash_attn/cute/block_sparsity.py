"""Lists of the blocks of keys that each block of queries sees."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from oneflash._abi import MASK_TILE, UnsupportedError


class BlockSparseTensorsTorch(NamedTuple):
    """Counts are (batch, heads, row blocks), and indices have one more axis.

    Without a mask_mod, a block in either list is wholly visible. The last three fields order
    upstream's backward, and are not needed.
    """

    mask_block_cnt: Tensor
    mask_block_idx: Tensor
    full_block_cnt: Tensor | None = None
    full_block_idx: Tensor | None = None
    cu_total_m_blocks: Tensor | None = None
    cu_block_idx_offsets: Tensor | None = None
    block_size: tuple[int, int] | None = None
    dq_write_order: Tensor | None = None
    dq_write_order_full: Tensor | None = None
    spt: bool | None = None


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    if indices.ndim != 4 or counts.ndim != 3 or not counts.shape[2] == indices.shape[2] == rows:
        raise ValueError(
            f"block_sparse_tensors has counts {tuple(counts.shape)} and indices "
            f"{tuple(indices.shape)}, but by its block_size both must start (batch, heads, {rows})"
        )
    in_use = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    places = torch.where(in_use, indices.long(), columns)  # the rest go to a spare column
    return in_use.new_zeros(*places.shape[:3], columns + 1).scatter_(3, places, True)[..., :-1]


def _as_mask(
    lists: BlockSparseTensorsTorch, q: Tensor, k: Tensor, by_keys: bool, may_tile: bool
) -> dict[str, Tensor]:
    """oneflash's `mask_tiles` or `mask`. The backward's lists go `by_keys`."""
    if q.ndim != 4 or k.ndim != 4 or lists.cu_total_m_blocks is not None:
        raise UnsupportedError("oneflash takes block_sparse_tensors only beside dense q, k and v")
    sizes, lengths = lists.block_size or (MASK_TILE, MASK_TILE), (q.shape[1], k.shape[1])
    blocks = [-(-length // size) for length, size in zip(lengths, sizes)]
    grid = blocks[::-1] if by_keys else blocks
    visible = _listed(lists.mask_block_cnt, lists.mask_block_idx, *grid)
    if lists.full_block_cnt is not None and lists.full_block_idx is not None:
        visible = visible | _listed(lists.full_block_cnt, lists.full_block_idx, *grid)
    visible = visible.mT if by_keys else visible
    unit = MASK_TILE if may_tile and not any(size % MASK_TILE for size in sizes) else 1
    for axis, size, length in zip((2, 3), sizes, lengths):
        visible = visible.repeat_interleave(size // unit, axis).narrow(axis, 0, -(-length // unit))
    return {"mask": visible} if unit == 1 else {"mask_tiles": visible.int()}
