"""How a tensor lies in memory, and how far it is from a reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def are_aligned(strides: Sequence[int]) -> bool:
    """Every row is its own, and lies a multiple of 16 bytes from the first."""
    return strides[-1] == 1 and all(stride > 0 and stride % 8 == 0 for stride in strides[:-1])


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    is_aligned = are_aligned(tensor.stride()) and tensor.storage_offset() % 8 == 0
    return tensor if is_aligned else packed_copy(tensor)


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The same values with these strides. It is a copy only where it must be."""
    if tensor.stride() == strides:
        return tensor
    sizes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or actual == wanted for size, actual, wanted in sizes):
        return tensor.as_strided(tensor.shape, strides)
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in strides)]
    copy = distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return copy.as_strided(tensor.shape, strides)


def tokens_of(tensor: torch.Tensor) -> torch.Tensor:
    """[B * S, H, ...] from [B, H, S, ...], which is a view of what most models send."""
    return tensor.transpose(1, 2).flatten(0, 1)


def as_samples(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """[B, H, S, ...] with its tokens dealt out, in order, to so many samples."""
    tokens = tokens_of(tensor)
    return tokens.view(count, len(tokens) // count, *tokens.shape[1:]).transpose(1, 2)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm. Where zeros are expected, it is the absolute error."""
    distance = (actual.to(expected.device).double() - expected).norm()
    return float(distance) / (float(expected.norm()) or 1.0)
