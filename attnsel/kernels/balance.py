"""Balancing channels: q times s and k over s give the same logits, and round far better."""

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.numerics import to_half

LIMIT = tl.constexpr(scheme.MAX_BALANCE_EXPONENT)


@triton.jit
def _log2_size(squares: tl.tensor) -> tl.tensor:
    return 0.5 * tl.log2(squares + (tl.max(squares, 0) * 2.0**-24 + 1e-36))


@triton.jit
def balance_exponents(
    query_squares: tl.tensor, key_variances: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """log2 of each channel's s, an integer: about sqrt(rms k / rms q), with 1 in the middle."""
    is_channel = tl.arange(0, query_squares.shape[0]) < HEAD_DIM
    ideal = tl.where(is_channel, 0.5 * (_log2_size(key_variances) - _log2_size(query_squares)), 0.0)
    ideal -= tl.sum(ideal, 0) / HEAD_DIM
    ideal = tl.where(is_channel & (tl.abs(ideal) < 1e3), ideal, 0.0)  # not for NaN or infinity
    return tl.minimum(tl.maximum(tl.floor(ideal + 0.5), -LIMIT), LIMIT).to(tl.int32)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def balanced(query: tl.tensor, Gains: tl.tensor) -> tl.tensor:
    """A block of queries times their head's gains, which rounds nothing."""
    gains = tl.load(Gains + tl.arange(0, query.shape[1]))
    return to_half(query.to(tl.float32) * gains[None, :], query.dtype)
