"""Trains a small MeanFlow model, whose target needs a forward-mode derivative of the network.

MeanFlow (Geng et al., 2025) learns u(z, r, t), the mean velocity of a flow between two times, so
that one step turns noise into a sample. Here a sample is a sine wave, cut into tokens.
"""

from __future__ import annotations

import argparse
import math

import torch
from torch import Tensor, nn

import oneflash

TOKENS, PATCH, WIDTH, HEAD_DIM = 32, 4, 64, 32


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.times = nn.Linear(PATCH, WIDTH), nn.Linear(2, WIDTH)
        self.positions = nn.Parameter(torch.randn(TOKENS, WIDTH) * 0.3)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, PATCH))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x = self.embed(z) + self.positions + self.times(torch.cat([t, t - r], -1))
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        u: Tensor = self.head(x + self.project(oneflash.attention(q, k, v).flatten(2)))
        return u


def waves(count: int, device: str) -> Tensor:
    angles = torch.linspace(0, 4 * math.pi, TOKENS * PATCH, device=device)
    phases = 2 * math.pi * torch.rand(count, 1, device=device)
    return (angles + phases).sin().view(count, TOKENS, PATCH)


def meanflow_loss(network: Network, x: Tensor) -> Tensor:
    noise = torch.randn_like(x)
    r, t = torch.rand(2, len(x), 1, 1, device=x.device).sort(0).values
    z, velocity = (1 - t) * x + t * noise, noise - x
    # u, and how it changes along the flow. The tangent passes through attention.
    changes = velocity, torch.zeros_like(r), torch.ones_like(t)
    u, du_dt = torch.func.jvp(network, (z, r.clone(), t.clone()), changes)[:2]
    return nn.functional.mse_loss(u, (velocity - (t - r) * du_dt).detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    network = Network().to(arguments.device)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    print(" step   loss")
    for step in range(1, arguments.steps + 1):
        loss = meanflow_loss(network, waves(32, arguments.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step == 1 or step % 10 == 0:
            print(f"{step:5} {loss.item():6.3f}")


if __name__ == "__main__":
    main()
