"""Does training on int8_train drift? A small diffusion transformer learns photographs both ways.

Without a GPU, the kernels' arithmetic runs in plain torch.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib import pyplot
from skimage import data
from torch import nn

from benchmarks.shared.eight_bit import DEVICE, eight_bit

SIDE, PATCH, WIDTH, HEADS, DEPTH, BATCH = 24, 2, 128, 2, 4, 8
TRAINING = ("astronaut", "rocket", "coffee", "hubble_deep_field", "immunohistochemistry")
HELD_OUT = ("chelsea",)
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def exact(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query.float(), key.float(), value.float())


class Block(nn.Module):
    """Without a norm on q and k, which would hide a drift of their scale."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.modulation = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: torch.Tensor, time: torch.Tensor, attention: Attention) -> Any:
        gain, shift = self.modulation(time).chunk(2, -1)
        qkv = self.qkv(F.layer_norm(x, [WIDTH]) * (1 + gain) + shift).bfloat16()
        mixed = attention(*qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4))
        x = x + self.out(mixed.transpose(1, 2).flatten(2).float())
        return x + self.mlp(F.layer_norm(x, [WIDTH]))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(3 * PATCH**2, WIDTH), nn.Linear(WIDTH, 3 * PATCH**2)
        self.time = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        grid = torch.cartesian_prod(*[torch.arange(SIDE // PATCH)] * 2)[..., None]
        angles = (grid * torch.logspace(0, -1.5, WIDTH // 4)).flatten(1)
        self.positions = nn.Parameter(torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, x: torch.Tensor, time: torch.Tensor, attention: Attention) -> Any:
        x, time = self.embed(x) + self.positions, self.time(time)
        for block in self.blocks:
            x = block(x, time, attention)
        return self.head(F.layer_norm(x, [WIDTH]))


def photographs(names: tuple[str, ...]) -> list[torch.Tensor]:
    photos = (torch.from_numpy(getattr(data, name)()).permute(2, 0, 1) for name in names)
    return [F.avg_pool2d(photo / 127.5 - 1, 4) for photo in photos]


def batch(photos: list[torch.Tensor], size: int, generator: torch.Generator) -> list[torch.Tensor]:
    """Noised crops as tokens, their times, and flow matching's target."""

    def below(limit: int) -> int:
        return int(torch.randint(limit, (), generator=generator))

    crops = []
    for _ in range(size):
        photo = photos[below(len(photos))]
        top, left = (below(length - SIDE) for length in photo.shape[1:])
        crops.append(photo[:, top : top + SIDE, left : left + SIDE])
    clean = F.pixel_unshuffle(torch.stack(crops), PATCH).flatten(2).mT
    noise = torch.randn(clean.shape, generator=generator)
    time = torch.rand(size, 1, 1, generator=generator)
    return [x.to(DEVICE) for x in (clean.lerp(noise, time), time, noise - clean)]


def learning_rate(step: int, steps: int) -> float:
    return 2e-3 * min(step / 100, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def train(attention: Attention, seed: int, steps: int) -> dict[int, float]:
    """The held-out loss at intervals, always under exact attention."""
    torch.manual_seed(seed)
    model, photos = Transformer().to(DEVICE), photographs(TRAINING)
    generator, curve = torch.Generator().manual_seed(seed), {}
    held_out = batch(photographs(HELD_OUT), 256, torch.Generator().manual_seed(99))
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = learning_rate(step, steps)
        *inputs, target = batch(photos, BATCH, generator)
        F.mse_loss(model(*inputs, attention), target).backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % (steps // 20) == 0:
            with torch.no_grad():
                curve[step] = float(F.mse_loss(model(*held_out[:2], exact), held_out[2]))
    return curve


def tables(options: argparse.Namespace) -> Iterator[str]:
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for seed in (0, 1):
        for name, attention, style in (("exact", exact, "-"), ("8-bit", eight_bit, "x")):
            curve, label = train(attention, seed, options.steps), f"{name}, seed {seed}"
            yield " ".join([label, *(f"{loss:.5f}" for loss in curve.values())])
            axes.plot(list(curve), list(curve.values()), f"C{seed}{style}", label=label)
    axes.set(xlabel="Step", ylabel="Held-out loss", yscale="log")
    axes.legend()
    if options.charts:
        figure.savefig(options.charts / "drift.png", dpi=110)
