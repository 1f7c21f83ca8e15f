"""Takes over the calls of torch's flex_attention operator that carry our mark.

Only for that operator does torch.compile turn the functions into graphs and their captured tensors
into arguments. Calls without the mark pass through untouched.
"""

from __future__ import annotations

import math
from typing import Any

import torch.nn.attention.flex_attention as theirs
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as operator

from oneflash import _abi
from oneflash._torch.flex import forms, passes, routes
from oneflash._torch.flex.call import Call
from oneflash._torch.flex.expression import to_text

# Among kernel_options, and so in the key of torch's caches of compiled graphs.
MARK, VERSION = "ONEFLASH", _abi.version()
ONLY_IF_FASTER = "ONEFLASH_ONLY_IF_FASTER"
_RESULTS = 3 if hasattr(theirs, "AuxRequest") else 2

_torchs_call = type(operator).__call__


def _fits_a_graph(call: Call) -> bool:
    expressions = (call.score_mod, call.mask.mask_mod) if call.mask else (call.score_mod,)
    return not routes.opacity(call) and all(map(to_text, expressions))


def _is_slower_than_torch(call: Call, query: Tensor, value: Tensor) -> bool:
    form, reason = passes.choose(call, query, value)
    if reason or not form:
        return True
    rest = [term for term in form.terms if not forms.is_alibi(term, False)]
    return forms.layout_of(forms.sum_of(rest)) is forms.Layout.PIECES


def _take_over(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float,
    options: dict[str, Any],
    *extras: Any,
) -> Any:
    wants_max, is_from_torch = options.get("OUTPUT_MAX", False), ONLY_IF_FASTER in options
    call = routes.make_call(query, key, score_mod, block_mask, float(scale), wants_max, *extras)
    fits = _fits_a_graph(call)
    if is_from_torch and (not fits or _is_slower_than_torch(call, query, value)):
        unmarked = {name: each for name, each in options.items() if MARK not in name}
        return operator(query, key, value, score_mod, block_mask, scale, unmarked, *extras)
    if not fits:
        return tuple(query.new_empty(()) for _ in range(_RESULTS))  # see `attend`
    out, lse, largest = routes.attend(call, query, key, value)
    largest = largest if wants_max else lse.new_empty(0)
    if is_from_torch:  # its function expects units of log 2
        lse, largest = lse / math.log(2), largest / math.log(2)
    return (out, lse, largest)[:_RESULTS]


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 6 and isinstance(args[6], dict) and MARK in args[6]:
        return _take_over(*args, **kwargs)
    return _torchs_call(self, *args, **kwargs)


type(operator).__call__ = _call  # type: ignore[method-assign]
_attend_between_graphs = routes.out_of_the_compilers_sight()


def _unchanged(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float,
    wants_max: bool,
) -> Any:
    """For torch.compile to trace. A result without axes tells it to break the graph."""
    results = operator(
        query,
        key,
        value,
        _unchanged if score_mod is None else score_mod,
        theirs._create_empty_block_mask(query, key).as_tuple()
        if block_mask is None
        else block_mask,
        scale,
        {MARK: VERSION, "OUTPUT_MAX": wants_max},
    )
    if results[0].ndim:
        return results
    return _attend_between_graphs(query, key, value, score_mod, block_mask, scale, wants_max)
