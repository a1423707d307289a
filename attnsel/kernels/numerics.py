"""Conversions and softmax bookkeeping shared by the Triton kernels."""

import triton
import triton.language as tl

# Triton's interpreter cannot multiply bfloat16 and rounds to 8 and 16 bits wrongly.
INTERPRETED = tl.constexpr(not isinstance(tl.cdiv, triton.JITFunction))
TRITON = tuple(map(int, triton.__version__.split(".")[:2]))

# The kernels negate q, so that a row's best key has the lowest product.
MASKED_NEG_LOGIT = tl.constexpr(0x7FFF00)
# The running sums may grow to 2**70 to keep each tile's own best key as `row_max`.
MAX_LOG2_SUM = tl.constexpr(70.0)
# Log2 units for each unit of an integer logit. A unit is far below the quantisation noise,
# so nothing is lost, and float32 rounding cannot move P by more than 1.1%.
STEEPEST_SLOPE = tl.constexpr(1 / 64)
# An integer below 2**22 that is added to this float's bits is added to its value too. So an INT32
# sum that starts from these bits needs no conversion, and a float that is added to it is rounded.
FLOAT_BIAS = tl.constexpr(1.5 * 2**23)
FLOAT_BIAS_BITS = tl.constexpr(0x4B400000)
# Strides travel in units of 8 elements. The compiler then knows their alignment without
# specialising on their values, which would recompile for a new length.
STRIDE_UNIT = tl.constexpr(8)


@triton.jit
def bound(x: tl.tensor) -> tl.tensor:
    """A loop bound. Triton 3.6's interpreter cannot loop to a tensor under NumPy 2.4."""
    if INTERPRETED:
        return x if isinstance(x, int) else x.handle.data.item()
    else:
        return x


@triton.jit
def biased_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The bits of the float that is FLOAT_BIAS plus the product."""
    start = tl.full([a.shape[0], b.shape[1]], FLOAT_BIAS_BITS, tl.int32)
    return tl.dot(a, b, start, out_dtype=tl.int32)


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
    return (x + FLOAT_BIAS).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_int8_words(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Four bytes in each word, and their sum."""
    a, b, c, d = to_int8(a), to_int8(b), to_int8(c), to_int8(d)
    a, b, c, d = a.to(tl.int32), b.to(tl.int32), c.to(tl.int32), d.to(tl.int32)
    words = a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24
    return words.to(tl.uint32, bitcast=True), a + b + c + d


@triton.jit
def rough_log2(x: tl.tensor) -> tl.tensor:
    """Within 0.09, read from the float's bits."""
    return tl.fma(x.to(tl.int32, bitcast=True).to(tl.float32), 2.0**-23, -127.0)
