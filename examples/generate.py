"""Decodes with a paged KV cache and prints tokens a second as the context grows.

The model has random weights, and the context before each measurement is random too. Beside it runs
the same model on stored-matrix attention. On a GPU each step of both is one CUDA graph.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import oneflash

VOCABULARY, HEADS, KV_HEADS, HEAD_DIM, PAGE = 1024, 8, 2, 128, 16
WIDTH = HEADS * HEAD_DIM


class Context:
    """What all layers share: each sequence's length and pages, and the rotary tables."""

    def __init__(self, batch: int, capacity: int, dtype: torch.dtype) -> None:
        self.lengths = torch.zeros(batch, dtype=torch.int32)
        self.block_table = torch.randperm(batch * capacity // PAGE).view(batch, -1)
        angles = torch.outer(torch.arange(capacity), 1e6 ** -torch.arange(0, 1, 2 / HEAD_DIM))
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)


class Layer(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.qkv = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH + 2 * KV_HEADS * HEAD_DIM)
        )
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)
        )
        shape = (2, context.block_table.numel(), PAGE, KV_HEADS, HEAD_DIM)
        self.pages = torch.randn(shape, dtype=context.cos.dtype)
        self.copy_pages_to_rows()

    def copy_pages_to_rows(self) -> None:
        """The stored-matrix version keeps (k or v, batch, heads, rows, dim), with no pages."""
        gathered = self.pages[:, self.context.block_table]
        self.rows = gathered.flatten(2, 3).transpose(2, 3).contiguous()

    def attend_paged(self, q: Tensor, k: Tensor, v: Tensor, _: int) -> Tensor:
        """One call rotates q and k, appends k and v to their pages, and attends."""
        context = self.context
        out: Tensor = oneflash.cache_attention(
            q,
            self.pages[0],
            self.pages[1],
            context.lengths,
            k=k,
            v=v,
            block_table=context.block_table,
            rotary_cos=context.cos,
            rotary_sin=context.sin,
        )
        return out

    def attend_stored(self, q: Tensor, k: Tensor, v: Tensor, longest: int) -> Tensor:
        lengths = self.context.lengths
        cos, sin = self.context.cos[lengths, None, None], self.context.sin[lengths, None, None]

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        self.rows.index_copy_(3, lengths[:1].long(), torch.stack([rotate(k), v]).transpose(2, 3))
        keys, values = self.rows[..., :longest, :]
        scores = rotate(q).view(len(q), KV_HEADS, -1, HEAD_DIM) * HEAD_DIM**-0.5 @ keys.mT
        unfilled = torch.arange(longest) > lengths[:, None, None, None]
        weights = scores.masked_fill(unfilled, -torch.inf).softmax(-1)
        return torch.matmul(weights, values).view_as(q)

    def forward(self, x: Tensor, paged: bool, longest: int) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        attend = self.attend_paged if paged else self.attend_stored
        x = x + self.project(attend(q, k, v, longest).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class Decoder(nn.Module):
    def __init__(self, layers: int, context: Context) -> None:
        super().__init__()
        self.context = context
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(Layer(context) for _ in range(layers))

    def generate(self, paged: bool, length: int, steps: int) -> tuple[float, Tensor]:
        """Returns the tokens made a second, and the logits of the first step."""
        lengths = self.context.lengths
        tokens = torch.arange(len(lengths))[:, None] % VOCABULARY

        def step() -> Tensor:
            x = self.embed(tokens)
            for layer in self.layers:
                x = layer(x, paged, length + steps + 1)
            logits: Tensor = self.head(x)
            tokens.copy_(logits.argmax(-1))
            lengths.add_(1)
            return logits

        lengths.fill_(length)
        first_logits = step().float()
        repeat: Callable[[], object] = step
        if tokens.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            repeat = graph.replay
        began = time.perf_counter()
        for _ in range(steps):
            repeat()
        made = int((lengths - length - 1).sum())  # reading it waits for the GPU
        return made / (time.perf_counter() - began), first_logits


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.set_default_device(device)
    torch.manual_seed(0)
    dtype, layers, batch, steps, contexts = torch.float16, 4, 4, 64, [1024, 4096, 16384, 65536]
    if device == "cpu":
        dtype, layers, batch, steps, contexts = torch.float32, 2, 1, 8, [256, 2048, 16384]
    model = Decoder(layers, Context(batch, contexts[-1] + 128, dtype)).to(dtype)

    print(
        f"{layers} layers, {HEADS} heads on {KV_HEADS}, batch {batch}, pages of {PAGE}, on {device}"
    )
    print("context   oneflash tok/s   stored matrix tok/s   logits differ by")
    agreed = True
    for length in contexts:
        # Each version has written its own tokens by now, so start both from the same context.
        for layer in model.layers:
            assert isinstance(layer, Layer)
            layer.copy_pages_to_rows()
        (ours, logits), (theirs, expected) = (
            model.generate(paged, length, steps) for paged in (True, False)
        )
        difference = float((logits - expected).abs().max())
        agreed &= difference < 32 * torch.finfo(dtype).eps + 1e-5
        print(f"{length:7} {ours:16.0f} {theirs:21.0f} {difference:18.1e}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
