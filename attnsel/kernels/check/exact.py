"""Exact attention in 16 bits, for the rows of a sample and for the rows that are redone."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.check.views import kept_keys, load_rows
from attnsel.kernels.masking import sees
from attnsel.kernels.numerics import INTERPRETED, bound

LOG2_E = tl.constexpr(scheme.LOG2_E)
COMPARED = tl.constexpr(128 if INTERPRETED else 8)  # sampled rows that one program compares


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"M": self.rows, "N": self.keys, "num_warps": self.warps, "num_stages": self.stages}


def tiling(has_wgmma: bool, dim: int) -> Tiling:
    """Fixed for each kind of GPU and padded head dim."""
    if INTERPRETED:
        return Tiling(128, 128, 4, 1)
    if dim == 256:
        return Tiling(128, 32, 8, 2) if has_wgmma else Tiling(64, 32, 8, 2)
    return Tiling(64, 64, 4, 3) if has_wgmma else Tiling(128, 64, 8, 3 if dim < 128 else 2)


@triton.jit
def scores_of(
    products: tl.tensor,
    seen: tl.tensor,
    Mask: tl.tuple,
    rows: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """The products with what is hidden at -inf. With a bias they are scaled: see `slope_of`."""
    if CAUSAL:
        seen &= keys <= rows
    if Mask is not None:
        Rows = Mask[0] + rows * Mask[1]
        if Rows.dtype.element_ty == tl.int32:
            seen &= sees(Rows, keys)
        elif Rows.dtype.element_ty.is_floating():
            products = products * scale + tl.load(Rows + keys, seen, other=0).to(tl.float32)
        else:
            seen &= tl.load(Rows + keys, seen, other=0) != 0
    return tl.where(seen, products, float("-inf"))


@triton.jit
def gain_of(Mask: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """What turns a score into a logit."""
    if Mask is not None:  # noqa: SIM102
        if Mask[0].dtype.element_ty.is_floating():
            scale = 1.0
    return scale


@triton.jit
def slope_of(Mask: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """The same in log2 units. A bias of finfo.min must not meet it."""
    return gain_of(Mask, scale) * LOG2_E


@triton.jit
def load_tile(
    query: tl.tensor,
    rows: tl.tensor,
    head: tl.tuple,
    Keep: tl.tuple,
    Mask: tl.tuple,
    start: tl.tensor,
    EDGE: tl.constexpr,  # the tile may cross the last key or the diagonal
    CAUSAL: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Its keys, its values, and the rows' scores."""
    K, V, length, scale = head
    keys = start + tl.arange(0, N)
    kept = kept_keys(Keep, keys, keys < length if EDGE else tl.full([N], 1, tl.int1))
    key = load_rows(K, keys, kept, HEAD_DIM, query.shape[1])
    scores = tl.dot(query, tl.trans(key))
    if EDGE or (Keep is not None or Mask is not None):
        seen = tl.broadcast_to(kept[None, :], scores.shape[0], N)
        scores = scores_of(scores, seen, Mask, rows[:, None], keys[None, :], scale, EDGE and CAUSAL)
    return key, load_rows(V, keys, kept, HEAD_DIM, query.shape[1]), scores


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """The weights, what rescales the earlier sums, and the new top.

    The top is subtracted before scaling, so that the best key has a weight of one at any size.
    """
    new_top = tl.maximum(top, tl.max(scores, 1))
    finite_top = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights = tl.exp2((scores - finite_top[:, None]) * slope)
    return weights, tl.exp2((top - finite_top) * slope), new_top


@triton.jit
def merging(top: tl.tensor, other_top: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """What rescales the sums so far, what rescales another span's, and the new top."""
    new_top = tl.maximum(top, other_top)
    finite_top = tl.where(new_top == float("-inf"), 0.0, new_top)
    return tl.exp2((top - finite_top) * slope), tl.exp2((other_top - finite_top) * slope), new_top


@triton.jit
def _attend_tiles(
    state: tl.tuple,
    query: tl.tensor,
    rows: tl.tensor,
    head: tl.tuple,
    Keep: tl.tuple,
    Mask: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    EDGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    acc, total, top = state
    slope = slope_of(Mask, head[3])
    for start in tl.range(bound(first), bound(last), N, num_stages=1 if EDGE else None):
        _, value, scores = load_tile(
            query, rows, head, Keep, Mask, start, EDGE, CAUSAL, N, HEAD_DIM
        )
        weights, rescale, top = softmax_step(scores, top, slope)
        total = total * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None])
    return acc, total, top


@triton.jit
def attend(
    query: tl.tensor,
    rows: tl.tensor,
    head: tl.tuple,  # its keys, its values, their number and the scale
    Keep: tl.tuple,
    Mask: tl.tuple,
    first: tl.tensor,  # a multiple of N
    last: tl.tensor,  # another, or the number of keys
    CAUSAL: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """To a span of the keys: the weighted values, the sum of the weights, and the top score."""
    whole = last
    if CAUSAL:
        whole, last = tl.minimum(last, tl.min(rows, 0) + 1), tl.minimum(last, tl.max(rows, 0) + 1)
    whole = tl.maximum(whole // N * N, first)
    zeros = tl.zeros([query.shape[0]], tl.float32)
    state = (tl.zeros(query.shape, tl.float32), zeros, zeros - float("inf"))
    state = _attend_tiles(
        state, query, rows, head, Keep, Mask, first, whole, False, CAUSAL, N, HEAD_DIM
    )
    return _attend_tiles(
        state, query, rows, head, Keep, Mask, whole, last, True, CAUSAL, N, HEAD_DIM
    )


@triton.jit
def finish(acc: tl.tensor, total: tl.tensor, top: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """The output and the log-sum-exp. A row with no key gives zeros and -inf."""
    total = tl.where(total == 0, 1.0, total)
    return acc / total[:, None], top * (slope / LOG2_E) + tl.log(total)
