"""Trains a small byte-level GPT through oneflash, beside the same model on torch's attention.

It learns from Python's own standard library, so there is nothing to download.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import oneflash

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
HEAD_DIM = 64


def oneflash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = oneflash.attention(q, k, v, causal=True)
    return out


def torch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.project(attend(q, k, v).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        logits: Tensor = self.head(x)
        return logits


class Trainer:
    def __init__(self, model: GPT, attend: Attend) -> None:
        self.model, self.attend = copy.deepcopy(model), attend
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 1e-3)

    def step(self, windows: Tensor) -> tuple[float, float]:
        """Returns the loss and the milliseconds taken."""
        began = time.perf_counter()
        in_bf16 = windows.is_cuda and torch.cuda.get_device_capability()[0] >= 8
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=in_bf16):
            logits = self.model(windows[:, :-1], self.attend)
            loss = functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item(), (time.perf_counter() - began) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    layers, width, context, batch = (2, 128, 256, 4) if on_cpu else (6, 512, 4096, 4)

    sources = sorted(Path(argparse.__file__).parent.glob("*.py"))
    text = bytearray(b"".join(path.read_bytes() for path in sources))
    windows = (
        torch.frombuffer(text, dtype=torch.uint8).to(arguments.device).unfold(0, context + 1, 1)
    )
    torch.manual_seed(0)
    model = GPT(layers, width, context).to(arguments.device)
    trainers = Trainer(model, oneflash_attention), Trainer(model, torch_attention)

    print(f"{layers} layers of width {width}, {batch} x {context} tokens, on {arguments.device}")
    print("step   oneflash: loss      ms   torch: loss      ms")
    largest_gap = 0.0
    for step in range(1, arguments.steps + 1):
        chosen = windows[torch.randint(len(windows), (batch,))].long()
        (ours, our_time), (theirs, their_time) = (trainer.step(chosen) for trainer in trainers)
        largest_gap = max(abs(ours - theirs) / theirs, largest_gap)
        if step == 1 or step % 10 == 0:
            print(f"{step:4} {ours:16.4f} {our_time:7.1f} {theirs:13.4f} {their_time:7.1f}")
    print(f"the losses never differed by more than {largest_gap:.2%}")
    return 0 if largest_gap < 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
