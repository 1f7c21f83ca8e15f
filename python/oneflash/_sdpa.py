"""torch's scaled_dot_product_attention, on oneflash's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oneflash._arrays import Array, is_torch, require_torch, type_name
from oneflash._attention import attention
from oneflash._errors import ARGUMENT_ERRORS, reword

_MOST_HEADS = 65535
_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attn_mask",
    "bias": "attn_mask",
    "dropout": "dropout_p",
}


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


def _is_causal_bias(attn_mask: Array) -> bool:
    """torch's causal_lower_right and causal_upper_left are tensors whose values mean nothing."""
    return attn_mask is not None and "CausalBias" in str(type(attn_mask))


def _is_top_left(causal_bias: Array, query: Array, key: Array) -> bool:
    require_torch(query=query, key=key)
    made_for = causal_bias.seq_len_q, causal_bias.seq_len_kv
    if made_for != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask was made for {made_for[0]} queries and {made_for[1]} keys, but the call "
            f"has {query.shape[-2]} and {key.shape[-2]}"
        )
    return bool(causal_bias.variant.name == "UPPER_LEFT")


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
    top_left = True
    if _is_causal_bias(attn_mask):
        attn_mask, is_causal, top_left = None, True, _is_top_left(attn_mask, query, key)
    elif attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    # To torch the axis before the rows is like any other, so it may pass our limits on heads.
    heads_as_batch = False
    for name, tensor in list(tensors.items()):
        if not is_torch(tensor):
            raise TypeError(f"{name} is {type_name(tensor)}, but must be a torch tensor")
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor: pass its values to varlen_attention")
        shape = tensor.shape
        if len(shape) < 3:
            if len(shape) < 2 and name != "attn_mask":
                raise ValueError(f"{name} has shape {tuple(shape)}, but needs 2 axes or more")
            tensors[name] = tensor[(None,) * (3 - len(shape))]
        elif not (0 < shape[-3] <= _MOST_HEADS or enable_gqa):
            heads_as_batch = True
    rank = max(query.ndim, key.ndim, value.ndim)
    if heads_as_batch:
        tensors = {name: x.unsqueeze(-3) for name, x in tensors.items()}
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
    try:
        out = attention(
            q,
            k,
            v,
            layout="bshd" if rows_outermost else "bhsd",
            causal=is_causal,
            top_left=top_left,
            scale=scale,
            dropout=dropout_p,
            mask=mask,
            bias=bias,
        )
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES, heads_first=rows_outermost)
        raise
    if rows_outermost:
        out = out.transpose(1, 2)
    if heads_as_batch:
        return out.reshape(*leading, *out.shape[-2:])
    if rank == 4 and len(leading) == 1:
        return out
    return out.reshape(*leading, *out.shape[-min(rank, 3) :])
