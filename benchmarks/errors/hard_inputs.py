"""Inputs that break quantised attention: synthetic ones, and pretrained models' activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import attnsel
from attnsel.diagnose.accuracy import Shape, Tensors, gaussian_inputs


def synthetic(head_dim: int, device: torch.device) -> Iterator[tuple[str, Tensors]]:
    def draw(keys: int = 4096) -> Tensors:
        return gaussian_inputs(Shape(1, 4, 512, head_dim, keys), torch.bfloat16, device)

    query, key, value = draw()
    yield "Gaussian", (query, key, value)
    yield "Gaussian, 77 keys", draw(77)
    yield "V with mean 2", (query, key, value + 2)
    yield "V with mean 100", (query, key, value + 100)
    yield "V up to 1e5", (query, key, value * (1e5 / value.abs().max()))
    yield "Logits x 0.001", (query * 1e-3, key, value)
    yield "Logits x 5", (query * 5, key, value)
    yield "Logits x 100", (query * 100, key, value)
    yield "Q all zeros", (query * 0, key, value)
    yield "K all zeros", (query, key * 0, value)
    yield "V all zeros", (query, key, value * 0)

    query, key, value = draw()
    query[..., [3, 40]] *= 10
    key[..., [3, 17]] *= 10
    yield "Outlier channels x 10", (query, key, value)

    query, key, value = draw()
    query[..., 3] += 10
    key[..., 17] += 50
    yield "Offset channels", (query, key, value)

    query, key, value = draw()
    key[:, :, 1000] *= 50
    yield "One key x 50", (query, key, value)

    query, key, value = draw(75600)
    query, key, value = query * 0.3, key * 0.3, value + 1
    query[..., 0], key[..., 0], value[:, :, 0] = 12, 0, 0.05 * value[:, :, 0]
    key[:, :, 0, 0] = head_dim**0.5  # 12 nats ahead, which leaves the tail a third of the weight
    yield "Sink over 75,600 keys", (query, key, value)


def captured(model: torch.nn.Module, run: Callable[[], object]) -> list[Tensors]:
    calls: list[Tensors] = []

    def capture(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        calls.append((query.bfloat16(), key.bfloat16(), value.bfloat16()))
        return F.scaled_dot_product_attention(query, key, value, **options)

    attnsel.register_backend("capture", capture)
    with attnsel.use_backend(model, "capture"), torch.no_grad():
        run()
    return calls


def pretrained(side: int = 448) -> dict[str, list[Tensors]]:
    """Each layer's q, k and v for a photograph; for the diffusion model, a noised one."""
    from diffusers import UNet2DModel
    from skimage import data
    from transformers import AutoModel

    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    large, small = (
        F.interpolate(photo, each, mode="bicubic", antialias=True) for each in (side, 64)
    )
    noise = torch.randn(small.shape, generator=torch.Generator().manual_seed(0))
    dinov2 = AutoModel.from_pretrained("facebook/dinov2-small")
    ddpm = UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return {
        "dinov2-small": captured(dinov2, lambda: dinov2(large * 2.2)),
        "ddpm-cifar10-32": captured(ddpm, lambda: ddpm(0.7 * small + 0.7 * noise, 300)),
    }
