"""What the sparse kernels share: reading a head's tokens, and taking samples."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.numerics import INTERPRETED
from attnsel.kernels.sparse import scheme

GOLDEN_STEP = tl.constexpr(scheme.GOLDEN_STEP)
SAMPLED_SCORES = tl.constexpr(scheme.SAMPLED_SCORES)


def strided(x: torch.Tensor) -> tuple[object, ...]:
    """A [B, H, S, D] tensor, as `load_rows` takes it."""
    return (x, x.shape[1], *x.stride()[:3])


@triton.jit
def load_rows(
    X: tl.tuple,
    batch_head: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    Base, heads, batch_stride, head_stride, row_stride = X
    Base += batch_head // heads * batch_stride + batch_head % heads * head_stride
    channels = tl.arange(0, D)[None, :]
    offsets = rows.to(tl.int64)[:, None] * row_stride + channels
    return tl.load(Base + offsets, present[:, None] & (channels < HEAD_DIM), other=0.0)


@triton.jit
def load_sorted(
    X: tl.tuple,
    Order: tl.tensor,  # the head's own, or None for the tokens as they lie
    batch_head: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """The rows at `places` in the order, and zeros from `count` on."""
    rows = places if Order is None else tl.load(Order + places, places < count, other=0)
    return load_rows(X, batch_head, rows, places < count, HEAD_DIM, D)


@triton.jit
def kept_count(
    K: tl.tuple, Counts: tl.tensor, batch_head: tl.tensor, length: tl.tensor
) -> tl.tensor:
    return length if Counts is None else tl.load(Counts + batch_head // K[1])


@triton.jit
def operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(tl.float32 if INTERPRETED else dtype)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """What is not finite reaches the output by itself, and must not upset the choices."""
    return tl.where(tl.abs(x.to(tl.float32)) < 1e15, x, tl.zeros_like(x))


@triton.jit
def scattered(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The same places below `length` in every run. Any first few of them are evenly spread."""
    return (index * GOLDEN_STEP & 0xFFFF).to(tl.int64) * length >> 16


@triton.jit
def threshold(scores: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The lowest integer, from -1, that at most `share` of the sampled scores are above."""
    wanted, found = (
        (tl.full([], 0.5, tl.float32) + share * SAMPLED_SCORES).to(tl.int32),
        tl.zeros([], tl.int32),
    )
    for bit in range(31):
        trial = found | 0x40000000 >> bit
        found = tl.where(tl.sum((scores >= trial).to(tl.int32), 0) > wanted, trial, found)
    return tl.where(wanted < SAMPLED_SCORES, found, -1)
