"""One call that is too small to keep a GPU busy, by every route."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import oneflash
from oneflash._bench.programs.program import Program, activated
from oneflash._bench.timing import Job

_TOKENS = 512


def _jobs(device: torch.device, mode: str) -> dict[str, Job]:
    oneflash.activate("fa2")
    flash_attn = importlib.import_module("flash_attn")
    dense = list(torch.randn(4, 1, _TOKENS, 8, 64, dtype=torch.bfloat16, device=device))
    offsets = torch.tensor([0, _TOKENS], dtype=torch.int32, device=device)

    def job(function: Callable[..., Tensor], arrange: Callable[[Tensor], Tensor]) -> Any:
        *inputs, dout = (arrange(x).detach() for x in dense)
        if mode == "compiled":
            function = torch.compile(function, fullgraph=True)
        if mode != "both passes":
            return lambda: function(*inputs)
        inputs = [x.requires_grad_() for x in inputs]
        return lambda: torch.autograd.grad(function(*inputs), inputs, dout)

    def heads_first(x: Tensor) -> Tensor:
        return x.transpose(1, 2)

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    def packed(q: Tensor, k: Tensor, v: Tensor) -> Any:
        lengths = _TOKENS, _TOKENS
        return flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, *lengths, causal=True)

    ours = functools.partial(oneflash.scaled_dot_product_attention, is_causal=True)
    jobs = {
        "torch": Job(job(sdpa, heads_first)),
        "dense": Job(
            job(functools.partial(flash_attn.flash_attn_func, causal=True), Tensor.detach)
        ),
        "packed": Job(job(packed, Tensor.squeeze)),
        "sdpa": Job(job(ours, heads_first)),
    }
    if mode != "compiled":
        jobs["activated"] = Job(job(sdpa, heads_first), activated)
    if mode == "forward":
        q, k, v, _ = dense
        step = q[:, :1], k.clone(), v.clone(), k[:, :1], v[:, :1]
        lengths = offsets[1:] - 1
        jobs["cached"] = Job(
            lambda: flash_attn.flash_attn_with_kvcache(*step, cache_seqlens=lengths)
        )
    return jobs


def programs(device: torch.device) -> Iterator[Program]:
    for mode in ("forward", "both passes", "compiled"):
        yield Program(f"host time, {mode}", functools.partial(_jobs, device, mode), agree=False)
