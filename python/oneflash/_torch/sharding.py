"""DTensors: each rank attends over its share of the batch and of the heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash._arrays import Arrays
from oneflash._axes import HEADS, axis_of, separable
from oneflash._errors import wrong
from oneflash._fields import ATTENTION, Options, describe_result


def is_dtensor(x: object) -> bool:
    module = getattr(torch.distributed, "tensor", None)  # only if the program has imported it
    return module is not None and hasattr(module, "DTensor") and isinstance(x, module.DTensor)


def _split_axis(name: str, shape: Sequence[int], heads_first: bool, letters: str) -> int | None:
    """None if all ranks share the tensor."""
    axis = axis_of(name, len(shape), heads_first, letters)
    if axis is None or shape[axis] != 1:
        return axis
    may_be_shared = ATTENTION.fields[name].axes[0].isupper() or letters == HEADS
    return None if may_be_shared else axis


def _choose(arrays: Arrays, heads_first: bool, leader: str) -> list[str]:
    """BATCH, HEADS or "" for each axis of the mesh: as `leader` is sharded, where possible."""
    lead, q, k = arrays[leader], arrays["q"], arrays["k"]
    heads, key_heads = (x.shape[1 if heads_first and x.ndim == 4 else -2] for x in (q, k))
    unsplit = key_heads if key_heads > 1 else heads
    possible = separable([name for name in arrays if name != "rng_state"])
    chosen = []
    for size, placement in zip(lead.device_mesh.shape, lead.placements):
        letters = ""
        for each in possible:
            if placement.is_shard() and placement.dim == axis_of(
                leader, lead.ndim, heads_first, each
            ):
                letters = each
        if letters == HEADS:
            letters, unsplit = ("", unsplit) if unsplit % size else (HEADS, unsplit // size)
        chosen.append(letters)
    return chosen


def attend(
    options: Options,
    arrays: Arrays,
    attend_locally: Callable[[Options, Arrays], Sequence[Tensor]],
    wanted: Sequence[str] = ("out", "lse"),
) -> list[Tensor]:
    """A plain tensor among `arrays` counts as the same on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    first = next(name for name, x in arrays.items() if is_dtensor(x))
    mesh, heads_first = arrays[first].device_mesh, options.heads_first
    caches = ("k", "v") if "k_new" in arrays else ()
    chosen = _choose(arrays, heads_first, "k" if caches and is_dtensor(arrays["k"]) else first)

    def placements(name: str, shape: Sequence[int], shared: Any) -> list[Any]:
        axes = [_split_axis(name, shape, heads_first, x) if x else None for x in chosen]
        return [
            Shard(axis) if axis is not None else shared if letters else Replicate()
            for axis, letters in zip(axes, chosen)
        ]

    local = {}
    for name, x in arrays.items():
        if not is_dtensor(x):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        elif x.device_mesh != mesh:
            raise wrong(
                ValueError, name, f"is on {x.device_mesh}, but must be on {mesh} with {first}"
            )
        needed = placements(name, x.shape, Replicate())
        if list(x.placements) != needed:
            if name in caches:
                complaint = (
                    f"has placements {x.placements}, but to be updated must have {tuple(needed)}"
                )
                raise wrong(ValueError, name, complaint)
            x = x.redistribute(mesh, needed)
        # Each rank has a part of the gradient of what the ranks share.
        local[name] = x.to_local(grad_placements=placements(name, x.shape, Partial()))
    if "rng_state" in local:  # or ranks with one seed would drop the same scores
        shard = 0
        for size, index, letters in zip(mesh.shape, mesh.get_coordinate(), chosen):
            shard = shard * size + index if letters else shard
        local["rng_state"] = local["rng_state"] + shard
    results: list[Tensor] = []
    for name, x in zip(wanted, attend_locally(options, local)):
        shape = describe_result(name, arrays, heads_first)[0]
        strides = torch.empty(shape, device="meta").stride()
        where = placements(name, shape, Replicate())
        results.append(
            DTensor.from_local(
                x, mesh, where, run_check=False, shape=torch.Size(shape), stride=strides
            )
        )
    return results
