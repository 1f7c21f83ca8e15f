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

_LAYERS = 4  # calls in a job: XLA spends some microseconds on each program, and a model is one


def _jobs(device: torch.device, row: rows.Row, direction: str) -> dict[str, Job]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card
    import jax

    from oneflash.jax import dot_product_attention

    shape = row.batch, row.keys, row.heads, row.dim
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(_LAYERS)]
    arrays = list(map(jax.dlpack.from_dlpack, tensors))

    def layers(x: list[Any]) -> list[list[Any]]:
        """q, k, v and dout of each, all different, so that XLA merges no two calls."""
        return [[x[(layer + n) % _LAYERS] for n in range(4)] for layer in range(_LAYERS)]

    def wait_for_torch(_: object) -> None:
        """Its turns are then as long as JAX's, and meet the power limit alike."""
        if device.type == "cuda":
            torch.cuda.synchronize()

    def under_torch() -> Job:
        attend = functools.partial(oneflash.attention, causal=row.causal)
        if direction == "forward":
            return Job(lambda: tuple(attend(*x[:3]) for x in layers(tensors)), wait=wait_for_torch)
        leaves = layers([x.detach().requires_grad_() for x in tensors])
        graphs = [(attend(*x[:3]), x[:3], x[3].detach()) for x in leaves]
        return Job(
            lambda: sum((torch.autograd.grad(*x, retain_graph=True) for x in graphs), ()),
            wait=wait_for_torch,
        )

    def under_jax(function: Callable[..., Any], **options: str) -> Job:
        attend = functools.partial(function, is_causal=row.causal, **options)
        if direction == "forward":
            step = jax.jit(lambda x: tuple(attend(*each[:3]) for each in layers(x)))
            return Job(lambda: step(arrays), wait=jax.block_until_ready)
        graphs = [(jax.vjp(attend, *x[:3])[1], x[3]) for x in layers(arrays)]
        step = jax.jit(lambda graphs: sum((pullback(dout) for pullback, dout in graphs), ()))
        return Job(lambda: step(graphs), wait=jax.block_until_ready)

    jobs = {"torch": under_torch(), "jax": under_jax(dot_product_attention)}
    if device.type == "cuda":
        jobs["cudnn"] = under_jax(jax.nn.dot_product_attention, implementation="cudnn")
    return jobs


def programs(device: torch.device) -> Iterator[Program]:
    for row in rows.groups(1)["grid" if device.type == "cuda" else "small"]:
        for direction in rows.PASSES:
            jobs = functools.partial(_jobs, device, row, direction)
            yield Program(f"{row.name}, {direction} x {_LAYERS}", jobs, is_gpu_bound=True)
