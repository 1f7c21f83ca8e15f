"""Trains a small byte-level language model in Flax, through oneflash.jax.

It learns from Python's own standard library, so there is nothing to download.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import optax
from flax import nnx

import oneflash.jax

HEAD_DIM = 64


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, dtype=jnp.bfloat16, rngs=rngs)
        self.project = nnx.Linear(width, width, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.widen = nnx.Linear(width, 4 * width, rngs=rngs)
        self.narrow = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, key: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, -1, HEAD_DIM)
        q, k, v = jnp.unstack(qkv, axis=2)
        slopes = 0.25 ** jnp.arange(q.shape[2])  # ALiBi stands in for positions
        out = oneflash.jax.attention(
            q, k, v, causal=True, alibi_slopes=slopes, dropout=0.1, dropout_key=key
        )
        x = x + self.project(out.reshape(x.shape))
        return x + self.narrow(nnx.gelu(self.widen(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.first, self.second = Block(width, rngs), Block(width, rngs)
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array, key: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block, own_key in zip((self.first, self.second), jax.random.split(key)):
            x = block(x, own_key)
        return self.head(self.norm(x))


@nnx.jit
def train(model: Model, optimiser: nnx.Optimizer[Model], text: jax.Array, step: int) -> jax.Array:
    def loss_of(model: Model) -> jax.Array:
        logits = model(text[:, :-1], jax.random.key(step))
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]))

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimiser.update(model, gradients)
    return jnp.asarray(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_DIM}")
    parser.add_argument("--context", type=int, default=256)
    arguments = parser.parse_args()
    corpus = numpy.frombuffer(Path(argparse.__file__).read_bytes(), "uint8").astype("int32")
    windows = numpy.lib.stride_tricks.sliding_window_view(corpus, arguments.context + 1)
    model = Model(arguments.width, nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    draws = numpy.random.default_rng(0)
    print(f"On {jax.devices()[0]}\n step   loss")
    for step in range(1, arguments.steps + 1):
        text = jnp.asarray(windows[draws.integers(len(windows), size=8)])
        loss = train(model, optimiser, text, step)
        if step == 1 or step % 10 == 0:
            print(f"{step:5} {loss:6.3f}")


if __name__ == "__main__":
    main()
