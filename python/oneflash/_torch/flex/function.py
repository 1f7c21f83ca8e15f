"""oneflash.flex_attention. torch.compile traces this file."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oneflash._abi import UnsupportedError
from oneflash._arrays import require_torch, type_name
from oneflash._options import real
from oneflash._torch.arrays import require_strided

if torch.__version__ < "2.6":
    raise UnsupportedError(f"flex_attention needs torch 2.6 or later, not {torch.__version__}")

import torch.nn.attention.flex_attention as theirs

from oneflash._torch.flex import routes


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    tensors = {"query": query, "key": key, "value": value}
    require_torch(**tensors)
    require_strided(tensors)
    if query.device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(
            f"the tensors are on device {query.device}; oneflash runs on CPUs and NVIDIA GPUs"
        )
    for name, x in tensors.items():
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be (batch, heads, rows, dim)"
            )
        if not x.is_floating_point():
            raise TypeError(f"{name} has dtype {x.dtype}, but must have a floating-point one")
        if x.dtype != query.dtype and x.dtype.itemsize > 1:
            if not torch.is_autocast_enabled(query.device.type):
                raise TypeError(f"{name} has dtype {x.dtype}, but must have {query.dtype} or FP8")
    batch, heads, _, dim = query.shape
    if key.shape[3] != dim or (key.shape[0] != batch and key.shape[0] != 1):
        raise ValueError(
            f"key has shape {tuple(key.shape)}, but must have a batch of {batch} or 1, and the "
            f"query's dim of {dim}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value has shape {tuple(value.shape)}, but must start as the key's {tuple(key.shape)}"
        )
    if key.shape[1] != heads and not (enable_gqa and key.shape[1] and heads % key.shape[1] == 0):
        raise ValueError(
            f"key has {key.shape[1]} heads, but must have the query's {heads}, or with "
            "enable_gqa=True a divisor of that"
        )


def _check_block_mask(mask: Any, query: Tensor, key: Tensor) -> None:
    if not isinstance(mask, theirs.BlockMask):
        raise TypeError(
            f"block_mask is {type_name(mask)}, but must be torch's BlockMask or None; "
            "oneflash.attention takes other masks"
        )
    if mask.kv_indices.device != query.device:
        raise ValueError(
            f"block_mask is on device {mask.kv_indices.device}, but must be on {query.device}"
        )
    queries, keys = mask.seq_lengths
    if (queries != query.shape[2] or keys != key.shape[2]) and mask.BLOCK_SIZE[
        0
    ] != routes.NO_BLOCKS:
        raise ValueError(
            f"block_mask was made for {queries} queries and {keys} keys, but the call has "
            f"{query.shape[2]} and {key.shape[2]}"
        )
    if mask.kv_indices.shape[-2] * mask.BLOCK_SIZE[0] < query.shape[2]:
        raise ValueError(
            f"block_mask has lists for {mask.kv_indices.shape[-2]} blocks of {mask.BLOCK_SIZE[0]} "
            f"queries, but the call has {query.shape[2]} queries"
        )


def call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Mapping[str, Any] | None,
    return_aux: Any,
) -> Any:
    _check_tensors(query, key, value, enable_gqa)
    if block_mask is not None:
        _check_block_mask(block_mask, query, key)
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod is {type_name(score_mod)}, but must be a function or None")
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options is {type_name(kernel_options)}, but must be a dict")
    if return_aux is not None and not hasattr(return_aux, "max_scores"):
        raise TypeError(f"return_aux is {type_name(return_aux)}, but must be torch's AuxRequest")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux are both given, but a call takes one of them")
    wants_max = return_aux is not None and return_aux.max_scores
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else real("scale", scale)

    lists = None if block_mask is None else block_mask.as_tuple()
    arguments = query, key, value, score_mod, lists, scale, wants_max
    if torch.compiler.is_dynamo_compiling():
        import oneflash._torch.flex.compiling as compiling

        results = compiling.attend(*arguments)
    elif "torch._dynamo" in sys.modules:
        results = routes.out_of_the_compilers_sight()(*arguments)
    else:
        results = routes.trace_and_attend(*arguments)

    if return_aux is None:
        return (results[0], results[1]) if return_lse else results[0]
    lse, largest = results[1] if return_aux.lse else None, results[2] if wants_max else None
    return results[0], theirs.AuxOutput(lse=lse, max_scores=largest)
