"""Seeded inputs, and an output's distance from float64."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.adapters.probe import hardware, hardware_of
from attnsel.core import tensors as measures
from attnsel.core.budget import UNLIMITED
from attnsel.core.call import Call, Options
from attnsel.core.limits import LOSSY_TOLERANCE
from attnsel.core.platform import capability
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.context import context_of
from attnsel.dispatch.run import attend
from attnsel.planning.autotune import verify
from attnsel.planning.policy import policy_of

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_SAMPLED_ROWS, _SAMPLED_HEADS = 512, 4
_FOUR_BIT = {"sage3": 0.3}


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
    """This very backend's output, unmended, whatever ATTNSEL_BACKEND says; and its kernel."""
    call, options = Call(*tensors, mask), Options()
    context = context_of(call, options, NO_LAYER, policy_of((name,), max_error=UNLIMITED))
    return attend(context, call, options).out, context.plans[0].choice.source


def tolerance(name: str, exact: bool) -> float:
    """The relative error on Gaussian inputs above which a kernel is faulty."""
    return 0.01 if exact else _FOUR_BIT.get(name, LOSSY_TOLERANCE)


def _sample(
    output: torch.Tensor, tensors: Tensors, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Evenly spaced heads and query rows of unmasked attention, and the same in float64."""
    heads = slice(None, None, -(-output.shape[1] // _SAMPLED_HEADS))
    call = Call(*(x[-1:, heads] for x in tensors))  # type: ignore[arg-type]
    rows = verify.spaced_rows(call, count)
    return output[-1:, heads][:, :, rows], verify.reference(
        verify.only_rows(call, rows, False), None
    )


def relative_error(output: torch.Tensor, tensors: Tensors) -> float:
    """In the L2 norm, over a sample of the output."""
    return measures.relative_error(*_sample(output, tensors, _SAMPLED_ROWS))


def training_error(output: torch.Tensor, tensors: Tensors) -> float:
    """The worst of the output's and the three gradients', for a loss on a sample of the rows."""
    actual, expected = _sample(output, tensors, _SAMPLED_ROWS // 4)
    seeded = torch.Generator().manual_seed(1)
    gradient = torch.randn(actual.shape, generator=seeded).to(actual.dtype)
    got = torch.autograd.grad(actual, tensors, gradient.to(actual))
    wanted = torch.autograd.grad(expected, tensors, gradient.to(expected))
    errors = [measures.relative_error(actual.detach(), expected.detach())]
    # Both gradients have the inputs' dtype, and are zero outside the sample.
    for found, reference in zip(got, wanted, strict=True):
        size = torch.linalg.vector_norm(reference, dtype=torch.float32)
        distance = torch.linalg.vector_norm(found - reference, dtype=torch.float32)
        errors.append(float(distance) / (float(size) or 1.0))
    return float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
