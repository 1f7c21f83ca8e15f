"""Between padded batches (batch, rows, ...) and packed tokens."""

from __future__ import annotations

import torch
from einops import rearrange, repeat  # noqa: F401  (callers import them from here)
from torch import Tensor

from oneflash._arrays import require_torch
from oneflash._torch.earlier_releases import Applies


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(
        0, indices.long(), values
    )


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


class IndexFirstAxis(Applies):
    function = staticmethod(index_first_axis)


class IndexPutFirstAxis(Applies):
    function = staticmethod(index_put_first_axis)


class IndexFirstAxisResidual(Applies):
    function = staticmethod(index_first_axis_residual)


def _require_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    require_torch(hidden_states=hidden_states, **{name: mask})
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, but must match the first two axes of "
            f"hidden_states, {tuple(hidden_states.shape[:2])}"
        )


def _pack(
    hidden_states: Tensor, taken: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    (indices,) = taken.flatten().nonzero(as_tuple=True)
    padded = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, padded.cumsum(0, dtype=torch.int32), int(padded.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns the tokens, their flat indices, cu_seqlens, the longest length and the used lengths.

    Tokens of `unused_mask` take up room, but do not count as used.
    """
    _require_mask("attention_mask", attention_mask, hidden_states)
    used = attention_mask.bool()
    taken = used if unused_mask is None else used | unused_mask.bool()
    return (*_pack(hidden_states, taken, taken.sum(-1)), used.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that row, then zeros."""
    lengths = attention_mask_in_length
    _require_mask("attention_mask_in_length", lengths, hidden_states)
    rows, totals = lengths.shape[1], lengths.sum(1, keepdim=True)
    if (lengths < 0).any() or (totals > rows).any():
        raise ValueError(
            "attention_mask_in_length has a negative length, or a row that adds up to more than "
            f"the {rows} of hidden_states"
        )
    taken = torch.arange(rows, device=lengths.device) < totals
    return _pack(hidden_states, taken, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])
