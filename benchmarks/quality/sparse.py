"""What sparsity does to samples. A small diffusion transformer learns clips, with rotary positions.

Its clips pan across photographs, and have 8,192 tokens. Each budget samples from the same noise.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

import attnsel
from benchmarks.quality import drift

FRAMES, SIDE, SAMPLING_STEPS = 8, 64, 20
BUDGETS = (0.03, 0.05, 0.1, 0.2)


class Rotary(nn.Module):
    """Attention whose 32 pairs of channels turn with the frame, the row and the column."""

    def __init__(self) -> None:
        super().__init__()
        sizes = (FRAMES, SIDE // drift.PATCH, SIDE // drift.PATCH)
        grid = torch.cartesian_prod(*map(torch.arange, sizes))
        axes = zip(grid.T, (8, 12, 12), strict=True)
        angles = torch.cat(
            [axis[:, None] * torch.logspace(0, -2, pairs) for axis, pairs in axes], 1
        )
        self.turns = torch.polar(torch.ones_like(angles), angles).cuda()

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        pairs = (torch.view_as_complex(x.float().unflatten(3, (-1, 2))) for x in (query, key))
        query, key = (torch.view_as_real(x * self.turns).flatten(3).to(value) for x in pairs)
        return F.scaled_dot_product_attention(query, key, value)


def clip(photos: list[torch.Tensor]) -> torch.Tensor:
    """As tokens."""
    photo = photos[int(torch.randint(len(photos), ()))]
    down, right = torch.randint(-2, 3, (2,)).tolist()
    top, left = (int(torch.randint(14, length - SIDE - 14, ())) for length in photo.shape[1:])
    frames = [
        photo[:, top + down * i :, left + right * i :][:, :SIDE, :SIDE] for i in range(FRAMES)
    ]
    return F.pixel_unshuffle(torch.stack(frames), drift.PATCH).permute(0, 2, 3, 1).flatten(0, 2)


def trained(attention: Rotary, steps: int) -> drift.Transformer:
    model = drift.Transformer().cuda()
    photos = [x.cuda() for x in drift.photographs(drift.TRAINING)]
    model.positions = nn.Parameter(torch.zeros(drift.WIDTH, device="cuda"))
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = drift.learning_rate(step, steps)
        clean, time = torch.stack([clip(photos), clip(photos)]), torch.rand(2, 1, 1, device="cuda")
        noise = torch.randn_like(clean)
        loss = F.mse_loss(model(clean.lerp(noise, time), time, attention), noise - clean)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return model


def tables(options: argparse.Namespace) -> Iterator[str]:
    torch.manual_seed(0)
    attention, done = Rotary(), 0.0
    model = trained(attention, options.steps).requires_grad_(False)
    noise = torch.randn(8, len(attention.turns), 3 * drift.PATCH**2, device="cuda")

    def sample(backend: str | attnsel.Sparse) -> torch.Tensor:
        nonlocal done
        attnsel.set_backend(attention, backend)
        x = noise
        for step in range(SAMPLING_STEPS):
            done = step / SAMPLING_STEPS
            x = x - model(x, x.new_full((len(x), 1, 1), 1 - done), attention) / SAMPLING_STEPS
        return x.clamp(-1, 1)

    def psnr(samples: torch.Tensor) -> str:
        return f"{10 * math.log10(4 / F.mse_loss(samples, dense)):.1f}"

    dense = sample("sdpa")
    yield f"int8_fp8: {psnr(sample('int8_fp8'))} dB"
    for budget in BUDGETS:
        samples = sample(attnsel.Sparse(budget, progress=lambda: done))
        yield f"max_error={budget}: {psnr(samples)} dB\n{attnsel.report(attention)}"
