"""The attention function that transformers calls under the name "onefa"."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from oneflash._abi import UnsupportedError
from oneflash._attention import attention, cache_attention, varlen_attention
from oneflash._sdpa import scaled_dot_product_attention as sdpa
from oneflash._torch.transformers.compact_mask import CompactMask
from oneflash._torch.transformers.model_code import habits, uses_keyword

_APPLIED = """query key value attention_mask dropout scaling is_causal softcap s_aux sinks
    position_bias indices block_indices head_mask"""
# The mask says the same as the first line. The rest do not bear on the result.
_HARMLESS = """sliding_window position_ids cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k
    output_attentions output_hidden_states output_router_logits return_dict use_cache
    cache_position num_items_in_batch seq_idx deterministic"""
KNOWN_KEYWORDS = frozenset((*_APPLIED.split(), *_HARMLESS.split()))

_logger: Any = logging.get_logger("transformers.onefa")


def _check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Models pass their caller's keywords on. One that their own code does not use is harmless."""
    layer = type(module)
    for name, value in keywords.items():
        if name in KNOWN_KEYWORDS or value is None:
            continue
        if uses_keyword(layer.__module__, layer.__name__, name):
            raise UnsupportedError(
                f'{layer.__name__} gives its attention {name}, which "onefa" does not know: '
                'use attn_implementation="eager"'
            )


def _is_causal_without_mask(module: torch.nn.Module, is_causal: bool | None) -> bool:
    config = getattr(module, "config", None)
    known = habits.get(type(config))
    if known and not known.takes_sdpa_masks:  # it is given every mask, and its flags may be wrong
        return False
    if is_causal is None:
        is_causal = getattr(module, "is_causal", config is None or known is not None)
    return bool(is_causal)


def _keys_of_blocks(module: torch.nn.Module, blocks: Tensor) -> Tensor:
    size = getattr(getattr(module, "config", None), "index_block_size", None)
    if not isinstance(size, int):
        raise UnsupportedError(
            f"{type(module).__name__} gives its attention block_indices, but its config has no "
            'index_block_size: use attn_implementation="eager"'
        )
    steps = torch.arange(size, dtype=torch.int32, device=blocks.device)
    return (blocks.int()[..., None] * size + steps).flatten(-2)


def _gathers(lists: Tensor, q: Tensor, k: Tensor) -> bool:
    """Whether to pass the lists on, and not a mask.

    A GPU multiplies about 128 rows by a key in the time that it takes to gather it for one query.
    """
    (queries, heads), (keys, key_heads) = q.shape[1:3], k.shape[1:3]
    is_dense = q.is_cuda and queries >= 256 and keys * heads < 128 * lists.shape[3] * key_heads
    return lists.shape[1] in (1, key_heads) and not is_dense


def _selected(lists: Tensor, heads: int, keys: int) -> Tensor:
    """A mask from each query's list of keys, (batch, groups of heads, queries, count)."""
    lists = torch.where((lists >= 0) & (lists < keys), lists, keys).long()
    chosen = lists.new_zeros((*lists.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, lists, True)[..., :keys]
    return chosen.repeat_interleave(heads // lists.shape[1], 1) if lists.shape[1] > 1 else chosen


def _under_compact_mask(q: Tensor, k: Tensor, v: Tensor, mask: CompactMask, **options: Any) -> Any:
    causal, window, top_left = mask.band
    options.update(causal=causal, window=window)
    if mask.offsets is not None:
        flat = [x.flatten(0, 1) for x in (q, k, v)]
        return varlen_attention(flat[0], flat[1], flat[2], mask.offsets, **options).unflatten(
            0, q.shape[:2]
        )
    if mask.ends is not None:
        top_left = top_left or q.shape[1] == k.shape[1]
        return attention(q, k, v, seqused_k=mask.ends, top_left=top_left, **options)
    is_plain = not options["dropout"] and options["bias"] is None and q.dtype == k.dtype == v.dtype
    if mask.starts is not None and is_plain and not torch.is_grad_enabled():
        del options["dropout"]
        return cache_attention(q, k, v, None, cache_leftpad=mask.starts, **options)
    return attention(q, k, v, mask=mask.shown_keys, top_left=top_left, **options)


def onefa_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    head_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, rows, dim), and gives (batch, queries, heads, dim) and no weights."""
    if not KNOWN_KEYWORDS.issuperset(others):
        _check_keywords(module, others)
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        _logger.warning_once('"onefa" has no attention weights to output: use "eager" for them')
    if block_indices is not None:
        indices = _keys_of_blocks(module, block_indices)
    mask, bias = attention_mask, position_bias
    queries, keys = query.shape[2], key.shape[2]
    if dropout and not getattr(module, "training", True):
        dropout = 0.0
    causal = mask is None and queries > 1 and _is_causal_without_mask(module, is_causal)
    compact = None
    if isinstance(mask, CompactMask):
        band, is_intact = mask.band, not mask.is_edited
        if is_intact and mask.is_full_or_causal and not band.causal:
            mask = None  # as eager's is, so its shape does not matter
        elif not is_intact or mask.shape != (query.shape[0], 1, queries, keys):
            mask = mask.view(mask.shape)  # its dense form
        elif mask.is_full_or_causal and (band.top_left or queries == keys):
            mask, causal = None, True
        else:
            compact = mask
    is_plain = mask is bias is s_aux is sinks is indices is head_mask is None and softcap is None
    if is_plain and (queries == 1 or query.stride(2) > query.stride(1)):
        # The route with the least host time. Its result is laid out like the query.
        out = sdpa(query, key, value, None, dropout, causal, scaling, True)
        return out.transpose(1, 2).contiguous(), None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if sinks is not None and sinks.ndim == 1 and s_aux is None:
        s_aux, sinks = sinks, None
    wants_lse = sinks is not None
    options: dict[str, Any] = dict(
        scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, return_lse=wants_lse
    )

    # Packed documents would each index a bias from their own start, and lse is laid out otherwise.
    may_pack = bias is None and not wants_lse
    if compact is not None and indices is None and (compact.offsets is None or may_pack):
        result = _under_compact_mask(q, k, v, compact, bias=bias, **options)
    else:
        if mask is not None:
            if compact is not None:
                mask = mask.view(mask.shape)
            if mask.shape[-1] > keys:
                mask = mask[..., :keys]
            if mask.is_floating_point():
                bias = mask if bias is None else mask + bias
                mask = None
        if indices is not None:
            lists = indices[:, None] if indices.ndim == 3 else indices
            if _gathers(lists, q, k):
                options["indices"] = lists.transpose(1, 2)
            else:
                selected = _selected(lists, q.shape[2], keys)
                mask = selected if mask is None else mask & selected
        # top_left, since a static cache's unfilled rows come after the queries.
        result = attention(q, k, v, causal=causal, top_left=True, mask=mask, bias=bias, **options)

    out = result
    if sinks is not None:  # one for each query, (batch, heads, queries, 1)
        out, lse = result
        out = (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
    if head_mask is not None:
        out = out * head_mask.reshape(-1, 1).to(out.dtype)
    return out, None
