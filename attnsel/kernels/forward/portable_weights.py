"""Narrowing a tile's float32 weights into the operand P of the portable kernel."""

import triton
import triton.language as tl

from attnsel.kernels.numerics import FLOAT_BIAS, INTERPRETED, TRITON, to_e4m3, to_e4m3_words

# INT8 weights arrive as multiples of float16's smallest step. Converting two to float16 then
# rounds both, and leaves each as an integer in its half of the register.
LOG2_INT8_STEP = -24
# Triton 3.3 would take the packed words apart through shared memory.
PACKS_WORDS = tl.constexpr(not INTERPRETED and TRITON >= (3, 4))


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns so that an 8-bit P goes from accumulator to operand in place."""
    ROWS: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    return x.reshape(ROWS, N // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, N)


@triton.jit
def _quads(x: tl.tensor) -> tl.tuple:
    """Of each 16 columns, a thread holds two pairs of neighbours, which make one word of P."""
    ROWS: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    low, high = tl.split(x.reshape(ROWS, N // 16, 2, 4, 2).permute(0, 1, 3, 4, 2))
    a, b = tl.split(low.reshape(ROWS, N // 4, 2))
    c, d = tl.split(high.reshape(ROWS, N // 4, 2))
    return a, b, c, d


@triton.jit
def _binary(PTX: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1)


@triton.jit
def _bytes(PTX: tl.constexpr, words: tl.tensor) -> tl.tensor:
    """The words as bytes, after `PTX`. Being impure, it keeps the compiler from unpacking them."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    joined = tl.join(even, odd).reshape(words.shape[0], words.shape[1] * 4)
    return tl.inline_asm_elementwise(PTX, "=r,r", [joined], tl.int8, is_pure=False, pack=4)


@triton.jit
def _int8_weights(weights: tl.tensor) -> tl.tuple:
    """P - 128, since Triton multiplies only signed bytes, and the sums of P as it was rounded."""
    if PACKS_WORDS:
        a, b, c, d = _quads(weights)
        low = _binary("cvt.rn.f16x2.f32 $0, $2, $1;", a, b)
        high = _binary("cvt.rn.f16x2.f32 $0, $2, $1;", c, d)
        words = _binary("prmt.b32 $0, $1, $2, 0x6420;", low, high)
        sums = tl.sum(low + high, 1)
        sums = (sums & 0xFFFF) + (sums >> 16)
        return _bytes("xor.b32 $0, $1, 0x80808080;", words), sums.to(tl.float32)
    else:
        levels = tl.fma(weights, 2.0**24, FLOAT_BIAS - 128).to(tl.int32, bitcast=True)
        sums = (tl.sum(levels, 1) + 128 * weights.shape[1]) & 0xFFFF
        return operand_order(levels).to(tl.int8), sums.to(tl.float32)


@triton.jit
def _e4m3_weights(weights: tl.tensor) -> tl.tensor:
    if PACKS_WORDS:  # before Triton 3.9, sm89's own conversion goes through float16
        a, b, c, d = _quads(weights)
        return _bytes("mov.b32 $0, $1;", to_e4m3_words(a, b, c, d)).to(tl.float8e4nv, bitcast=True)
    else:
        return to_e4m3(operand_order(weights))


@triton.jit
def narrow_weights(weights: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """P in the order in which V's keys are stored, and each row's sum."""
    if dtype == tl.float16:
        return weights.to(tl.float16), tl.sum(weights, 1)
    elif dtype == tl.int8:
        return _int8_weights(weights)
    else:
        return _e4m3_weights(weights), tl.sum(weights, 1)
