"""What the backward's two kernels do alike: a tile's four INT8 products, and the way out."""

import triton
import triton.language as tl

from attnsel.kernels.numerics import FLOAT_BIAS, INTERPRETED, to_half, to_int8
from attnsel.kernels.portable_weights import operand_order
from attnsel.kernels.rotation import WIDTH, hadamard, rotate, rotation_matrix, row_steps
from attnsel.kernels.scheme import BACKWARD_TILE

TILE = tl.constexpr(BACKWARD_TILE)
CHANNELS = tl.constexpr(32)  # of each product that is summed over a tile


@triton.jit
def row_offsets(D: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE)[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def quantised_rows(x: tl.tensor) -> tl.tuple:
    """As the forward quantises its queries, so that the logits are the same."""
    rotated = rotate(x, rotation_matrix(x.dtype))
    steps = row_steps(rotated, None)
    return to_int8(rotated * (1.0 / steps)[:, None]), steps


@triton.jit
def store_operand(Rows: tl.tensor, Columns: tl.tensor, x: tl.tensor) -> None:
    """An INT8 operand must be contiguous along the summed axis, so it is kept both ways."""
    D: tl.constexpr = x.shape[1]
    tl.store(Rows + row_offsets(D), x)
    offsets = tl.arange(0, D)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(Columns + offsets, operand_order(tl.trans(x)))


@triton.jit
def products(own: tl.tensor, Rows: tl.tensor) -> tl.tensor:
    """[own rows, the tile's rows], in float32."""
    other = tl.load(Rows + row_offsets(own.shape[1]))
    return tl.dot(own, tl.trans(other), out_dtype=tl.int32).to(tl.float32)


@triton.jit
def zero_sums(D: tl.constexpr) -> tl.tuple:
    """Two [TILE, D] sums, each in parts of CHANNELS."""
    sums = ()
    for _ in tl.static_range(D // CHANNELS):
        sums += (tl.zeros([TILE, CHANNELS], tl.float32),)  # type: ignore[assignment]
    return sums, sums


@triton.jit
def narrowed(weights: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """In INT8 with a step for each row, and `scale` times those steps."""
    step = tl.maximum(tl.max(tl.abs(weights), 1) * (1 / 127), 1e-37)
    levels = tl.fma(weights, (1.0 / step)[:, None], FLOAT_BIAS).to(tl.int32, bitcast=True)
    return operand_order(levels).to(tl.int8), (step * scale)[:, None]


@triton.jit
def _add_product(total: tl.tensor, weights: tl.tuple, Columns: tl.tensor) -> tl.tensor:
    offsets = tl.arange(0, CHANNELS)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    product = tl.dot(weights[0], tl.trans(tl.load(Columns + offsets)), out_dtype=tl.int32)
    return tl.fma(product.to(tl.float32), weights[1], total)


@triton.jit
def accumulate(
    sums: tl.tuple, p: tl.tuple, ds: tl.tuple, PColumns: tl.tensor, DSColumns: tl.tensor
) -> tl.tuple:
    """Add the products of the narrowed P and dS, each with its operand, to the pair of sums."""
    of_p, of_ds = (), ()
    for part in tl.static_range(len(sums[0])):
        of_p += (_add_product(sums[0][part], p, PColumns + part * CHANNELS * TILE),)  # type: ignore[assignment]
        of_ds += (_add_product(sums[1][part], ds, DSColumns + part * CHANNELS * TILE),)  # type: ignore[assignment]
    return of_p, of_ds


@triton.jit
def store_unrotated(
    Rows: tl.tensor, present: tl.tensor, sums: tl.tuple, factor: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    """`factor` times the sums times the rotation's transpose."""
    dtype: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16
    PARTS: tl.constexpr = WIDTH // CHANNELS
    for group in tl.static_range(len(sums) // PARTS):
        result, channels = tl.zeros([TILE, WIDTH], tl.float32), tl.arange(0, WIDTH)[None, :]
        for part in tl.static_range(PARTS):
            matrix = hadamard(channels, tl.arange(0, CHANNELS)[:, None] + part * CHANNELS)
            result = tl.dot(sums[group * PARTS + part].to(dtype), matrix.to(dtype), result)
        channels += group * WIDTH
        result = to_half(result * factor, Rows.dtype.element_ty)
        tl.store(Rows[:, None] + channels, result, present[:, None] & (channels < HEAD_DIM))
