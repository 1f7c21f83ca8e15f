"""The group `jax`: the grid under torch, under JAX, and by JAX's own route to cuDNN."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

import oneflash
from oneflash._bench import rows
from oneflash._bench.programs.program import Program
from oneflash._bench.timing import Job


def _jobs(device: torch.device, row: rows.Row, direction: str) -> dict[str, Job]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card
    import jax

    from oneflash.jax import dot_product_attention

    shape = row.batch, row.keys, row.heads, row.dim
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(4)]
    *arrays, cotangent = map(jax.dlpack.from_dlpack, tensors)

    def under_torch() -> Job:
        if direction == "forward":
            return Job(lambda: oneflash.attention(*tensors[:3], causal=row.causal))
        inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        out = oneflash.attention(*inputs, causal=row.causal)
        return Job(lambda: torch.autograd.grad(out, inputs, tensors[3], retain_graph=True))

    def under_jax(function: Callable[..., Any], **options: str) -> Job:
        attend = jax.jit(functools.partial(function, is_causal=row.causal, **options))
        if direction == "forward":
            return Job(lambda: attend(*arrays), wait=jax.block_until_ready)
        pullback = jax.vjp(attend, *arrays)[1]
        pull = jax.jit(lambda pullback, cotangent: pullback(cotangent))
        return Job(lambda: pull(pullback, cotangent), wait=jax.block_until_ready)

    jobs = {"torch": under_torch(), "jax": under_jax(dot_product_attention)}
    if device.type == "cuda":
        jobs["cudnn"] = under_jax(jax.nn.dot_product_attention, implementation="cudnn")
    return jobs


def programs(device: torch.device) -> Iterator[Program]:
    for row in rows.groups(1)["grid" if device.type == "cuda" else "small"]:
        for direction in rows.PASSES:
            yield Program(
                f"{row.name}, {direction}", functools.partial(_jobs, device, row, direction)
            )
