"""The backwards' parts: quantising rows, a tile's INT8 products, and the way out."""

import triton
import triton.language as tl

from attnsel.kernels.forward.portable_weights import operand_order
from attnsel.kernels.numerics import (
    FLOAT_BIAS,
    INTERPRETED,
    STRIDE_UNIT,
    biased_dot,
    to_half,
    to_int8,
)
from attnsel.kernels.rotation import WIDTH, hadamard, rotate, rotation_matrix, row_steps
from attnsel.kernels.scheme import BACKWARD_TILE

TILE = tl.constexpr(BACKWARD_TILE)
CHANNELS = WIDTH  # of each product that is summed over a tile, so that it is unrotated whole
# Products that are added before their biases are taken out. A longer run would round away a
# faint tail behind one large weight.
RUN = tl.constexpr(32)


@triton.jit
def locate(heads: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The sample, the head and the rows of a program that takes TILE queries."""
    blocks = tl.cdiv(length, TILE)
    batch_head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return batch_head // heads, batch_head % heads, block * TILE + tl.arange(0, TILE)


@triton.jit
def own_rows(
    X: tl.tensor, strides: tl.tuple, heads: tl.tensor, length: tl.tensor,
    HEAD_DIM: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """That program's [TILE, D] of a tensor in the query's shape, with zeros outside it."""
    batch, head, rows = locate(heads, length)
    channels = tl.arange(0, D)[None, :]
    X += ((batch * strides[0] + head * strides[1] + rows * strides[2]) * STRIDE_UNIT)[:, None]
    return tl.load(X + channels, (rows < length)[:, None] & (channels < HEAD_DIM), other=0.0)


@triton.jit
def own_affine(
    Affine: tl.tensor, batch_head: tl.tensor, group: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """K's or V's, for the head that this query head attends to."""
    return Affine + (batch_head // group).to(tl.int64) * 2 * D


@triton.jit
def own_lse(Lse: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Infinite, so that it has no weights, for a row that sees no key or lies past the last."""
    lse = tl.load(Lse + rows, rows < length, other=float("inf"))
    return tl.where(lse == float("-inf"), float("inf"), lse)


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
def products(own: tl.tensor, Rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[own rows, COUNT other rows], in float32."""
    D: tl.constexpr = own.shape[1]
    other = tl.load(Rows + tl.arange(0, COUNT)[:, None] * D + tl.arange(0, D)[None, :])
    return tl.dot(own, tl.trans(other), out_dtype=tl.int32).to(tl.float32)


@triton.jit
def zero_sum(ROWS: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """A [ROWS, D] sum, in parts of CHANNELS."""
    parts = ()
    for _ in tl.static_range(D // CHANNELS):
        parts += (tl.zeros([ROWS, CHANNELS], tl.float32),)  # type: ignore[assignment]
    return parts


@triton.jit
def biased(parts: tl.tuple) -> tl.tuple:
    """The sum, and how many times each of its rows holds FLOAT_BIAS.

    It lasts for one run, since Triton 3.3 cannot return it inside another tuple.
    """
    return parts, tl.zeros([parts[0].shape[0]], tl.float32)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a normal number, without the instructions that a division spends on the others."""
    if INTERPRETED:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def accumulate(total: tl.tuple, weights: tl.tensor, Columns: tl.tensor) -> tl.tuple:
    """Add the product of the weights, in INT8 with a step for each row.

    It is added with its bias, which saves a conversion of every element.
    """
    parts, biases = total
    COUNT: tl.constexpr = weights.shape[1]
    step = tl.maximum(tl.max(tl.abs(weights), 1) * (1 / 127), 1e-37)
    levels = tl.fma(weights, _reciprocal(step)[:, None], FLOAT_BIAS).to(tl.int32, bitcast=True)
    levels = operand_order(levels).to(tl.int8)
    Columns += tl.arange(0, CHANNELS)[:, None] * COUNT + tl.arange(0, COUNT)[None, :]
    added = ()
    for part in tl.static_range(len(parts)):
        product = biased_dot(levels, tl.trans(tl.load(Columns + part * CHANNELS * COUNT)))
        added += (tl.fma(product.to(tl.float32, bitcast=True), step[:, None], parts[part]),)  # type: ignore[assignment]
    return added, biases + step


@triton.jit
def settled(total: tl.tuple) -> tl.tuple:
    """The same sum, without the biases."""
    parts, biases = total
    plain = ()
    for part in tl.static_range(len(parts)):
        plain += (tl.fma(biases[:, None], -FLOAT_BIAS, parts[part]),)  # type: ignore[assignment]
    return plain


@triton.jit
def store_unrotated(
    Rows: tl.tensor,
    present: tl.tensor,
    sums: tl.tuple,
    factor: tl.tensor,
    Gains: tl.tensor,  # those that balanced the queries, or None
    POWER: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """`factor` times the sums times the rotation's transpose, times the gains to a power of ±1."""
    dtype: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16
    index = tl.arange(0, WIDTH)
    matrix = hadamard(index[None, :], index[:, None]).to(dtype)
    for part in tl.static_range(len(sums)):
        result, channels = tl.dot(sums[part].to(dtype), matrix), part * WIDTH + index[None, :]
        if Gains is not None:
            gains = tl.load(Gains + channels)
            result = result * gains if POWER == 1 else result / gains
        result = to_half(result * factor, Rows.dtype.element_ty)
        tl.store(Rows[:, None] + channels, result, present[:, None] & (channels < HEAD_DIM))
