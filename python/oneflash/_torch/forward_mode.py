"""Forward mode in the kernels, which give out and lse together with their tangents."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._fields import Options, gradients_for
from oneflash._torch import derivatives
from oneflash._torch.direct import Pass, find_untraced_pass

RESULTS = ("out", "lse", "dout", "dlse")


def run(options: Options, arrays: Arrays, direction: Arrays) -> Sequence[Tensor]:
    """RESULTS, on real tensors. `direction` has the tangents of some of the `arrays`."""
    derivatives.require_differentiable(arrays)
    arrays = {name: x for name, x in arrays.items() if name not in RESULTS}
    arrays.update({"d" + name: x.to(arrays[name].dtype) for name, x in direction.items()})
    options = options._replace(flags=options.flags | _abi.TANGENTS)
    tensors = list(arrays.values())
    found = find_untraced_pass("forward", options, tuple(arrays), tensors, RESULTS)
    return (found or Pass("forward", options, arrays, RESULTS)).launch(tensors)


def with_tangents(options: Options, arrays: Arrays) -> Sequence[Tensor]:
    """In an autograd kernel: RESULTS for the tangents of its own level, from the levels below.

    It is empty if there are none, or if vmap could map the tangents but not the call.
    """
    if (
        not derivatives.in_forward_mode()
        or "k_new" in arrays
        or not torch._C._is_fwd_grad_enabled()
    ):
        return ()
    if any(
        each.key() == _functorch.TransformType.Vmap
        for each in _functorch.get_interpreter_stack() or ()
    ):
        return ()
    duals = {
        name: forward_ad.unpack_dual(x, level=0)
        for name, x in arrays.items()
        if not x.is_inference()
    }
    direction = {name: x.tangent for name, x in duals.items() if x.tangent is not None}
    has_rules = all("d" + name in gradients_for(direction) for name in direction)
    if (
        not direction
        or not has_rules
        or any(map(_functorch.is_legacy_batchedtensor, direction.values()))
    ):
        return ()
    moved = {**arrays, **{f"{name}'1": x for name, x in direction.items()}}
    with torch._C._AutoDispatchBelowAutograd():
        results: Sequence[Tensor] = torch.ops.oneflash.with_tangents(
            *derivatives.flatten(options, moved, RESULTS)
        )
    return results
