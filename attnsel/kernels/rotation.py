"""Rotating a block of queries or keys, and finding each row's INT8 step."""

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.numerics import INTERPRETED

WIDTH = tl.constexpr(scheme.ROTATION_WIDTH)
SIGNS = tl.constexpr(scheme.ROTATION_SIGNS)
QUERY_NORM_LIMIT = tl.constexpr(scheme.QUERY_NORM_LIMIT)
KEY_NORM_LIMIT = tl.constexpr(scheme.KEY_NORM_LIMIT)


@triton.jit
def hadamard(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A Hadamard matrix with signed rows. It multiplies norms by 8."""
    bits = rows & columns
    bits ^= bits >> 4
    bits ^= bits >> 2
    flips = ((rows.to(tl.int64) * 0 + SIGNS) >> rows).to(tl.int32)
    return tl.where((bits ^ bits >> 1 ^ flips) & 1 == 1, -1.0, 1.0)


@triton.jit
def rotation_matrix(dtype: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, WIDTH)
    matrix = hadamard(index[:, None], index[None, :])
    return matrix if INTERPRETED else matrix.to(dtype)


@triton.jit
def rotate(x: tl.tensor, rotation: tl.tensor) -> tl.tensor:
    groups = x.reshape(x.shape[0] * x.shape[1] // WIDTH, WIDTH)
    return tl.dot(groups.to(rotation.dtype), rotation).reshape(x.shape[0], x.shape[1])


@triton.jit
def row_steps(x: tl.tensor, NORM_LIMIT: tl.constexpr) -> tl.tensor:
    """Each row's smallest quantisation step; NaN where the row is not finite."""
    norm = tl.sqrt(tl.sum(x * x, 1))
    step = tl.maximum(tl.max(tl.abs(x), 1) * (1 / 127), 1e-30)
    if NORM_LIMIT is not None:
        step = tl.maximum(step, norm * (1 / NORM_LIMIT))
    return step + 0.0 * norm
