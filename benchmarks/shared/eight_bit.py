"""int8_train with no budget on a GPU, and on a CPU its arithmetic in plain torch."""

from __future__ import annotations

from typing import Any

import torch

import attnsel
from attnsel.kernels.backward import reference as reference_backward
from attnsel.kernels.forward.reference import value_grid
from attnsel.kernels.scheme import Scheme
from benchmarks.shared.peers import NO_BUDGET

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Simulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        weights = reference_backward.weights(query, key, query.shape[3] ** -0.5, 64)
        step, shift = (x.float() for x in value_grid(value, Scheme("int8", 64)))
        output = (weights @ ((value - shift) / step).round() * step + shift).to(value.dtype)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (query, key, value, output), scale = ctx.saved_tensors, gradient.shape[3] ** -0.5
        return tuple(reference_backward.gradients(query, key, value, output, gradient, scale, 64))


def eight_bit(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
    if DEVICE == "cpu":
        return Simulated.apply(query, key, value)  # type: ignore[no-untyped-call]
    return attnsel.attention(query, key, value, backend="int8_train", max_error=NO_BUDGET)
