"""Seeded inputs, and an output's distance from float64."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.adapters.probe import hardware
from attnsel.adapters.registry import AUTOMATIC
from attnsel.core.inputs import Arguments
from attnsel.core.platform import capability, on_device
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.run import run_call
from attnsel.dispatch.site import Site

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_SAMPLED_ROWS, _SAMPLED_HEADS = 512, 4


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    head_dim: int
    keys: int

    def __str__(self) -> str:
        text = "x".join(map(str, self[:4]))
        return text if self.keys == self.queries else f"{text}:{self.keys}"


def default_device() -> torch.device:
    return torch.device("cuda" if hardware().gpus else hardware().accelerator)


def default_half(device: torch.device) -> str:
    platform = on_device(hardware(), device.type, device.index)
    return "float16" if (0, 0) < capability(platform) < (8, 0) else "bfloat16"


def gaussian_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensors:
    """Views of [B, S, H, D] tensors, as models send them."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(length: int) -> torch.Tensor:
        size = (shape.batch, length, shape.heads, shape.head_dim)
        return torch.randn(size, generator=generator, dtype=dtype, device=device).transpose(1, 2)

    return draw(shape.queries), draw(shape.keys), draw(shape.keys)


def run_on(
    name: str, tensors: Tensors, mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, str]:
    """The output of exactly this backend, whatever ATTNSEL_BACKEND says, and its kernel's name."""
    policy = Policy((name,), measure=name in AUTOMATIC)
    output, choice = run_call(policy, Arguments(*tensors, mask), Site(), training=False)
    return output, choice.kernel.source if choice.kernel else ""


def relative_error(output: torch.Tensor, tensors: Tensors) -> float:
    """Relative L2 error of unmasked attention, over evenly spaced heads and query rows."""
    device = "cpu" if output.is_mps else output.device  # MPS has no float64
    heads = slice(None, None, -(-output.shape[1] // _SAMPLED_HEADS))
    rows = slice(None, None, -(-output.shape[2] // _SAMPLED_ROWS))
    query, key, value = (x[-1, heads].to(device).double() for x in tensors)
    expected = (query[:, rows] @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value
    return float((output[-1, heads, rows].to(device) - expected).norm() / expected.norm())
