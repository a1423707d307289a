"""How a mask or sparse attention tells a kernel which tiles of keys each block of queries runs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

HEADER = tl.constexpr(3)


class TileLists(NamedTuple):
    """An item is one block of one head. The tiles of summaries are numbered after the keys'."""

    lists: torch.Tensor
    """Int32 [items, HEADER + tiles]: which block of all heads the item is, how many tiles it runs
    unmasked, and how many in all; then those tiles."""
    seen: torch.Tensor
    """Int8 [items, 1 + tiles of summaries, N]: the mask of each of its masked tiles.

    Or the call's own edges or bias, as `masking` describes them.
    """
    query_order: torch.Tensor | None = None
    """Int32 [B * H, Sq]: the rows that make up sparse attention's blocks."""


@triton.jit
def list_of(Lists: tl.tensor, item: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return Lists + item.to(tl.int64) * (HEADER + tiles)


@triton.jit
def masks_of(
    Seen: tl.tensor, item: tl.tensor, tiles: tl.tensor, key_length: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    return Seen + item.to(tl.int64) * (1 + tiles - (key_length + N - 1) // N) * N


@triton.jit
def log2_weight(tile: tl.tensor, key_length: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """A summary weighs as much as the N keys that it stands in for."""
    return (tile * N >= key_length).to(tl.float32) * (7.0 if N == 128 else 6.0)
