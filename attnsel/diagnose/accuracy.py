"""Seeded inputs, and an output's distance from float64."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.adapters.probe import hardware, hardware_of
from attnsel.autotune import verify
from attnsel.core.platform import capability
from attnsel.core.request import Request
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.policy import policy_of
from attnsel.dispatch.run import attend
from attnsel.masks.types import Dense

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
    return "float16" if (0, 0) < capability(hardware_of(device)) < (8, 0) else "bfloat16"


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
    request = Request(*tensors, None if mask is None else Dense(mask))
    result = attend(request, NO_LAYER, policy_of((name,)))
    return result.out, result.choice.source if result.choice else ""


def relative_error(output: torch.Tensor, tensors: Tensors) -> float:
    """Relative L2 error of unmasked attention, over evenly spaced heads and query rows."""
    heads = slice(None, None, -(-output.shape[1] // _SAMPLED_HEADS))
    request = Request(*(x[-1:, heads] for x in tensors))  # type: ignore[arg-type]
    rows = verify.spaced_rows(request, _SAMPLED_ROWS)
    expected = verify.reference(verify.only_rows(request, rows))
    return verify.relative_error(output[-1:, heads][:, :, rows], expected)
