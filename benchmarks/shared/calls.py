"""Measuring single calls on a GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch

from attnsel.diagnose.accuracy import Shape, Tensors, gaussian_inputs

DEVICE = torch.device("cuda")


class Layer(torch.nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)


def inputs(shape: Shape, training: bool = False) -> Tensors:
    tensors = gaussian_inputs(shape, torch.bfloat16, DEVICE)
    for tensor in tensors:
        tensor.requires_grad_(training)
    return tensors


def both_passes(attention: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> None:
    """The backward only if the inputs need gradients."""
    output = attention(*arguments)
    if output.requires_grad:
        torch.autograd.grad(output, arguments[:3], output.detach())


def extra_bytes(call: Callable[[], torch.Tensor]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output = call()
    return torch.cuda.max_memory_allocated() - before - output.nbytes
