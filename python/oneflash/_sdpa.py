"""torch's scaled_dot_product_attention, on oneflash's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oneflash._arrays import Array, is_torch, type_name
from oneflash._attention import attention


def _leading_shape(tensors: dict[str, Array]) -> list[int]:
    """What the axes before the heads broadcast to."""
    shape = [1] * (max(tensor.ndim for tensor in tensors.values()) - 3)
    for name, tensor in tensors.items():
        for axis in range(-4, -tensor.ndim - 1, -1):
            if shape[axis + 3] == 1:
                shape[axis + 3] = tensor.shape[axis]
            elif tensor.shape[axis] not in (1, shape[axis + 3]):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but its leading axes must broadcast "
                    f"to {tuple(shape)}"
                )
    return shape


def _one_batch_axis(tensor: Array, leading: Sequence[int]) -> Array:
    if tensor.ndim == 4 and len(leading) == 1 and tensor.shape[0] == leading[0]:
        return tensor
    rest = tensor.shape[-3:]
    return tensor.expand(*leading, *rest).reshape(math.prod(leading), *rest)


def _match_heads(q: Array, k: Array, v: Array, enable_gqa: bool) -> tuple[Array, Array, Array]:
    if q.shape[1] == 1 and not enable_gqa:
        q = q.expand(-1, max(k.shape[1], v.shape[1]), -1, -1)
    heads = q.shape[1]
    for name, count in (("key", k.shape[1]), ("value", v.shape[1])):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            raise ValueError(
                f"{name} has {count} heads, but must have 1 or the {heads} of query, or with "
                "enable_gqa=True a divisor of that"
            )
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    return q, k, v


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """torch.nn.functional.scaled_dot_product_attention, with the same arguments and meaning.

    Tensors are (..., heads, rows, dim). A bool `attn_mask` shows the keys where it is True, and a
    float one is added to the scores. `is_causal` is aligned to the top left.
    """
    tensors = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    for name, tensor in tensors.items():
        if not is_torch(tensor):
            raise TypeError(f"{name} is {type_name(tensor)}, but must be a torch tensor")
        if tensor.ndim < 2 and name != "attn_mask":
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but needs 2 axes or more")
    rank = max(query.ndim, key.ndim, value.ndim)
    tensors = {name: x if x.ndim >= 3 else x[(None,) * (3 - x.ndim)] for name, x in tensors.items()}
    leading = _leading_shape(tensors)
    q, k, v = (_one_batch_axis(tensors[name], leading) for name in ("query", "key", "value"))
    q, k, v = _match_heads(q, k, v, enable_gqa)

    mask = bias = None
    if attn_mask is not None:
        mask = tensors["attn_mask"]
        shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(1, *mask.shape[-3:]) if shared else _one_batch_axis(mask, leading)
        if mask.is_floating_point():
            mask, bias = None, mask

    # The result is laid out like the query, so that a caller's transpose back is contiguous.
    rows_outermost = q.stride(2) > q.stride(1)
    if rows_outermost:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = attention(
        q,
        k,
        v,
        layout="bshd" if rows_outermost else "bhsd",
        causal=is_causal,
        top_left=True,
        scale=scale,
        dropout=dropout_p,
        mask=mask,
        bias=bias,
    )
    if rows_outermost:
        out = out.transpose(1, 2)
    if rank == 4 and len(leading) == 1:
        return out
    return out.reshape(*leading, *out.shape[-min(rank, 3) :])
