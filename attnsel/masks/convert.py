"""Converting a 4-D mask tensor to the form that a kernel takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch


def is_key_mask(mask: torch.Tensor) -> bool:
    return bool(mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1)


def compact(mask: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, so that no work is spent on repeats."""
    if mask.requires_grad or 0 not in mask.stride():
        return mask
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def snapshot(mask: torch.Tensor | None) -> torch.Tensor | None:
    """A copy for a backward, since the program may reuse its mask before then."""
    if mask is None or mask.requires_grad:  # autograd guards a learned one
        return mask
    return compact(mask).clone().expand(mask.shape)


def additive(mask: torch.Tensor, dtype: torch.dtype, hidden: float = float("-inf")) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, mask.new_full((), hidden, dtype=dtype))
    if mask.dtype == dtype:
        return mask
    if torch.finfo(dtype).max >= torch.finfo(mask.dtype).max:
        return mask.to(dtype)
    # A finite value must stay finite: a row of them is not a row with every key hidden.
    lowest = torch.finfo(dtype).min
    return torch.where(mask.isinf(), mask, mask.clamp_min(lowest)).to(dtype)


def aligned_bias(mask: torch.Tensor, query: torch.Tensor, key_length: int) -> torch.Tensor:
    """An additive copy for all the keys, whose rows start on 16-byte boundaries."""
    bias = query.new_empty(*mask.shape[:3], -(-key_length // 8) * 8)[..., :key_length]
    return bias.copy_(additive(mask, query.dtype))


def with_causal(mask: torch.Tensor | None, rows: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """`mask`, with the keys after each of the query `rows` hidden too."""
    keys = torch.arange(key.shape[2], device=key.device)
    past = keys <= rows.view(1, 1, -1, 1)
    if mask is None:
        return past
    return mask & past if mask.dtype == torch.bool else torch.where(past, mask, float("-inf"))


def open_empty_rows(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask with rows that see no key made to see all, and a bool of those rows."""
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        return mask | empty, empty
    empty = mask.amax(-1, keepdim=True) == float("-inf")
    return mask.masked_fill(empty, 0.0), empty


def from_edges(mask: torch.Tensor, keys: int) -> torch.Tensor:
    """The bools that a mask's edges stand for. Any other mask stays as it is."""
    if mask.dtype != torch.int32:
        return mask
    places = torch.arange(keys, device=mask.device)
    passed: Iterator[torch.Tensor] = (places >= each for each in mask.split(1, 3))
    return functools.reduce(torch.logical_xor, passed)
