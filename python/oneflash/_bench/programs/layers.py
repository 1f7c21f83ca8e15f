"""Both passes of flash-attn's other layers, beside a copy of as many bytes as they must move."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import oneflash
from oneflash._bench.programs.program import Program
from oneflash._bench.timing import Job


def _upstream(module: str) -> Any:
    oneflash.activate("fa2")
    return importlib.import_module(f"flash_attn.{module}")


def _randn(device: torch.device, rows: int, *rest: int) -> Tensor:
    rows = rows if device.type == "cuda" else max(rows // 256, 1)
    return torch.randn(rows, *rest, dtype=torch.bfloat16, device=device, requires_grad=True)


def _beside_a_copy(layer: Callable[..., Any], inputs: list[Tensor], trips: int) -> dict[str, Job]:
    """`trips` is how often an array like the first input must be read or written."""
    results = layer(*inputs)
    douts = [torch.randn_like(x) for x in (results if isinstance(results, tuple) else [results])]
    source, target = torch.zeros(2, inputs[0].nbytes * trips // 16, device=douts[0].device).double()
    return {
        "copy": Job(lambda: target.copy_(source)[:1]),
        "oneflash": Job(lambda: torch.autograd.grad(layer(*inputs), inputs, douts)),
    }


def _rotary(device: torch.device) -> dict[str, Job]:
    cos, sin = torch.randn(2, 4096, 64, dtype=torch.bfloat16, device=device)
    layer = functools.partial(_upstream("layers.rotary").apply_rotary_emb, cos=cos, sin=sin)
    return _beside_a_copy(layer, [_randn(device, 16, 4096, 32, 128)], 4)


def _cross_entropy(device: torch.device, classes: int) -> dict[str, Job]:
    logits = _randn(device, 8192, classes)
    labels = torch.randint(classes, logits.shape[:1], device=device)
    loss = _upstream("ops.triton.cross_entropy").cross_entropy_loss
    return _beside_a_copy(lambda x: loss(x, labels)[0], [logits], 3)


def _norm(device: torch.device, columns: int, fused: bool) -> dict[str, Job]:
    norm = _upstream("ops.triton.layer_norm").rms_norm_fn
    x = _randn(device, 2**28 // columns, columns)
    weight = torch.ones_like(x[0], requires_grad=True)
    if not fused:
        return _beside_a_copy(functools.partial(norm, bias=None), [x, weight], 5)
    return _beside_a_copy(
        lambda x, weight, residual: norm(x, weight, None, residual, dropout_p=0.1, prenorm=True),
        [x, weight, torch.randn_like(x, requires_grad=True)],
        9,
    )


def programs(device: torch.device) -> Iterator[Program]:
    def program(name: str, jobs: Callable[..., dict[str, Job]], *arguments: Any) -> Program:
        return Program(name, functools.partial(jobs, device, *arguments), agree=False)

    yield program("rotary", _rotary)
    for classes in (151936, 50257):
        yield program(f"cross-entropy, {classes} classes", _cross_entropy, classes)
    for columns in (4096, 5120, 768, 128):
        yield program(f"RMSNorm, {columns} columns", _norm, columns, False)
    yield program("RMSNorm, 4096 columns, with dropout and a residual", _norm, 4096, True)
