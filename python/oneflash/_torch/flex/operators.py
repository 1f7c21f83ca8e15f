"""torch.ops.oneflash.flex_forward and flex_backward. A tracer sees nothing of their insides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash._torch.derivatives import first_order
from oneflash._torch.flex import mask_cache
from oneflash._torch.flex.call import Call, new_out, new_statistic
from oneflash._torch.flex.expression import Expression, from_text, to_text
from oneflash._torch.flex.masks import FlexMask
from oneflash._torch.flex.passes import Passes, spread_out

_FIRST_LIST, _FIRST_OTHER = 3, 6  # among the arguments: see schemas.py


def _origin(tensor: Tensor) -> str:
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode is None:
        return mask_cache.UNKNOWN if torch.compiler.is_compiling() else mask_cache.OUTSIDE
    if not isinstance(tensor, FunctionalTensor):  # another compiler may yet get this graph
        return mask_cache.UNKNOWN
    slot = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    if slot is None:
        return mask_cache.UNKNOWN
    return mask_cache.OUTSIDE if slot.proxy.node.op == "placeholder" else str(slot.proxy.node.name)


def attend(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor] | None:
    """None if an expression cannot be put into text."""
    score, mask = call.score_mod, call.mask
    texts = to_text(score), to_text(mask.mask_mod) if mask else ""
    if None in texts:
        return None
    mask = mask or FlexMask(Expression(score.root), (), ())
    origins = " ".join(map(_origin, (*mask.lists, *mask.mask_mod.captured)))
    tensors = map(list, (score.captured, mask.mask_mod.captured, mask.lists))
    results: Sequence[Tensor] = torch.ops.oneflash.flex_forward(
        *(q, k, v, *tensors, texts[0], score.numbers, texts[1], mask.mask_mod.numbers),
        *(mask.block_size, origins, call.scale, call.wants_max),
    )
    return results


def _passes(values: Sequence[Any], wants_max: bool = False) -> Passes:
    q, k, v, score_tensors, mask_tensors, lists, *others = values
    score_text, score_numbers, mask_text, mask_numbers, block_size, origins, scale = others
    score = Expression(from_text(score_text, tuple(score_numbers)), score_tensors)
    mask = None
    if lists:
        mask_mod = Expression(from_text(mask_text, tuple(mask_numbers)), mask_tensors)
        mask = FlexMask(mask_mod, lists, block_size, origins.split())
    return Passes(Call(score, mask, scale, wants_max), q, k, v)


def forward(*values: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        out, lse, largest = _passes(values[:-1], values[-1]).forward(*values[:3])
    return out, lse, lse.new_empty(0) if largest is None else largest


def fake_forward(*values: Any) -> tuple[Tensor, ...]:
    q, lse = values[0], new_statistic(values[0])
    return new_out(q, values[2]), lse, lse.new_empty(lse.shape if values[-1] else 0)


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator runs below autograd, which must differentiate the expression."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.no_grad())
        yield


def backward(*values: Any) -> list[Tensor]:
    *call, out, lse, dout, dlse, wanted = values
    with _with_autograd():
        gradients = _passes(call).backward((*call[:3], out, lse), dout, dlse, wanted)
    return [each.contiguous() for each in gradients]


def fake_backward(*values: Any) -> list[Tensor]:
    learned = [x for x, want in zip(values[_FIRST_LIST], values[-1]) if want]
    return [x.new_empty(x.shape) for x in (*values[:_FIRST_LIST], *learned)]


def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    lists = inputs[_FIRST_LIST:_FIRST_OTHER]
    ctx.save_for_backward(*inputs[:_FIRST_LIST], *output[:2], *(x for each in lists for x in each))
    ctx.counts, ctx.others = list(map(len, lists)), inputs[_FIRST_OTHER:-1]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: object) -> Any:
    q, k, v, out, lse, *rest = saved = ctx.saved_tensors
    remaining = iter(rest)
    lists = [[next(remaining) for _ in range(count)] for count in ctx.counts]
    wanted = list(ctx.needs_input_grad[_FIRST_LIST])
    dout = torch.zeros_like(out) if dout is None else dout
    values = q, k, v, *lists, *ctx.others, out, lse, dout, dlse, wanted
    gradients = first_order(
        lambda: tuple(torch.ops.oneflash.flex_backward(*values)), (*saved, dout)
    )
    # The result must have the structure that torch found in the arguments.
    unused = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad]
    return *gradients[:3], spread_out(gradients[3:], wanted), *unused[_FIRST_LIST + 1 :]
