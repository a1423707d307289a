"""Balancing channels: q times s and k over s give the same logits, and round far better."""

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.numerics import to_half

LIMIT = tl.constexpr(scheme.MAX_BALANCE_EXPONENT)


@triton.jit
def _log2_sizes(squares: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """Over the usual channel's."""
    is_channel = tl.arange(0, squares.shape[0]) < HEAD_DIM
    sizes = 0.5 * tl.log2(squares + (tl.max(squares, 0) * 2.0**-24 + 1e-36))
    sizes -= tl.sum(tl.where(is_channel, sizes, 0.0), 0) / HEAD_DIM
    return tl.where(is_channel & (tl.abs(sizes) < 1e3), sizes, 0.0)  # not NaN or infinity


@triton.jit
def balance_exponents(
    query_squares: tl.tensor, key_variances: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """log2 of each channel's s, an integer: about sqrt(rms k / rms q).

    No channel shrinks below the usual size, where its rounding would spoil the other's gradient.
    """
    of_query, of_key = _log2_sizes(query_squares, HEAD_DIM), _log2_sizes(key_variances, HEAD_DIM)
    ideal = tl.minimum(0.5 * (of_key - of_query), tl.minimum(tl.maximum(of_key, 0.0), LIMIT))
    ideal = tl.maximum(ideal, -tl.minimum(tl.maximum(of_query, 0.0), LIMIT))
    return tl.floor(ideal + 0.5).to(tl.int32)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def balanced(query: tl.tensor, Gains: tl.tensor) -> tl.tensor:
    """A block of queries times their head's gains, which rounds nothing."""
    gains = tl.load(Gains + tl.arange(0, query.shape[1]))
    return to_half(query.to(tl.float32) * gains[None, :], query.dtype)
