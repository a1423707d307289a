"""Conversions and softmax bookkeeping shared by the Triton kernels."""

import triton
import triton.language as tl

# Triton's interpreter cannot multiply bfloat16 and rounds to 8 and 16 bits wrongly.
INTERPRETED = tl.constexpr(not isinstance(tl.cdiv, triton.JITFunction))

# The kernels negate q, so that a row's best key has the lowest product.
MASKED_NEG_LOGIT = tl.constexpr(0x7FFF00)
# The running sums may grow to 2**70 to keep each tile's own best key as `row_max`.
MAX_LOG2_SUM = tl.constexpr(70.0)
# Log2 units for each unit of an integer logit. A unit is far below the quantisation noise,
# so nothing is lost, and huge logits cannot turn float32 rounding into an overflow of P.
STEEPEST_SLOPE = tl.constexpr(1 / 16)


@triton.jit
def bound(x: tl.tensor) -> tl.tensor:
    """A loop bound. Triton 3.6's interpreter cannot loop to a tensor under NumPy 2.4."""
    if INTERPRETED:
        return x if isinstance(x, int) else x.handle.data.item()
    else:
        return x


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        magnitude = (tl.minimum(tl.abs(x), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
        byte = (magnitude + 0x80000) >> 20 | tl.where(x < 0, 0x80, 0)
        return byte.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        return x.to(tl.float8e4nv)


@triton.jit
def _e4m3_byte(x: tl.tensor) -> tl.tensor:
    return to_e4m3(x).to(tl.uint8, bitcast=True).to(tl.uint32)


@triton.jit
def to_e4m3_words(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Four bytes in each word. Built from shifts, some came out as NaN at head dim 256."""
    if INTERPRETED:
        return _e4m3_byte(a) | _e4m3_byte(b) << 8 | _e4m3_byte(c) << 16 | _e4m3_byte(d) << 24
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .b16 low, high;
            cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
            cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
            mov.b32 $0, {low, high};
            }""",
            "=r,f,f,f,f",
            [a, b, c, d],
            tl.uint32,
            is_pure=True,
            pack=1,
        )


@triton.jit
def to_half(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        rounded = (x.to(tl.uint32, bitcast=True) + 0x8000) >> 16
        return tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round to nearest: adding 1.5 * 2**23 leaves the integer in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns so that FP8 P goes from accumulator to operand in place."""
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    return x.reshape(rows, columns // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, columns)
