"""One tile of online softmax for the Hopper kernel: from negated INT32 logits to the operand P."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnsel.kernels.forward.hopper_bias import BYTE
from attnsel.kernels.numerics import MASKED_NEG_LOGIT, MAX_LOG2_SUM, STEEPEST_SLOPE

# float16 P is 2**10 at the reference key, and the reference moves once P would pass 2**15.
LOG2_PEAK = gl.constexpr(10.0)
RESCALE_THRESHOLD = gl.constexpr(5.0)


def _rescale_if_needed_ptx(count: int) -> tuple[str, str]:
    """PTX that scales a thread's accumulators, unless every factor in the warp is 1."""
    first_row, second_row = f"${2 * count}", f"${2 * count + 2}"
    code = (
        "{.reg .pred moved;"
        f"setp.neu.f32 moved, {first_row}, 0f3F800000;"
        f"setp.neu.or.f32 moved, {second_row}, 0f3F800000, moved;"
        "vote.sync.any.pred moved, moved, -1; @!moved bra.uni DONE${:uid};"
        + "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
        + "DONE${:uid}:}"
    )
    return code, ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


RESCALE_32, CONSTRAINTS_32 = map(gl.constexpr, _rescale_if_needed_ptx(32))
RESCALE_64, CONSTRAINTS_64 = map(gl.constexpr, _rescale_if_needed_ptx(64))
# The distance from the best logit is an integer below 2048, so its bits are also a float16 that
# counts in 2**-24. So are the bits of the result: 126 - slope * distance, clamped at zero.
PAIR_TO_BYTES = gl.constexpr(
    "{.reg .b32 distance, top; mov.b32 top, 0x007e007e;"
    "add.s16x2 distance, $1, $2; fma.rn.relu.f16x2 $0, distance, $3, top;}"
)
PAIR_TO_BIASED = gl.constexpr(
    "{.reg .b32 distance; add.s16x2 distance, $1, $2; fma.rn.f16x2 $0, distance, $3, $4;}"
)
HIGHER_HALF = gl.constexpr(
    "{.reg .b16 a, b; mov.b32 {a, b}, $1; max.f16 a, a, b; cvt.f32.f16 $0, a;}"
)
TWICE_IN_HALVES = gl.constexpr("cvt.rn.satfinite.f16x2.f32 $0, $1, $1;")


@gluon.jit
def _higher_pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _lower_pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("min.s16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _unary(PTX: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def _column_pairs(x: gl.tensor) -> gl.tuple:
    return gl.split(x.reshape([x.shape[0], x.shape[1] // 2, 2]))


@gluon.jit
def _higher_half(pair: gl.tensor) -> gl.tensor:
    return _unary(HIGHER_HALF, pair).to(gl.float32, bitcast=True)


@gluon.jit
def _biased_bytes(
    pairs: gl.tensor, minus_lowest: gl.tensor, slope: gl.tensor, Line: gl.tensor
) -> gl.tuple:
    """As PAIR_TO_BYTES with a line of `hopper_bias`, and what that adds to a row's best logit."""
    places = gl.arange(0, pairs.shape[1], gl.SliceLayout(0, pairs.type.layout))
    bias = gl.load(Line.to(gl.pointer_type(gl.int32)) + places)
    slope = _unary(TWICE_IN_HALVES, slope * (BYTE * 2.0**24))
    operands = [pairs, minus_lowest[:, None], slope[:, None], bias[None, :]]
    pairs = gl.inline_asm_elementwise(PAIR_TO_BIASED, "=r,r,r,r,r", operands, gl.int32, True, 1)
    best = _higher_half(gl.reduce(pairs, 1, _higher_pair))
    # Rounded down, since the byte after 126 is NaN.
    top = _unary("cvt.rz.f16x2.f32 $0, $1, $1;", gl.fma(best, -1.0 / BYTE, 126.0) * 2.0**-24)
    narrowing = _unary(TWICE_IN_HALVES, gl.zeros_like(best) + 2.0**-24 / BYTE)
    pairs = gl.inline_asm_elementwise(
        "fma.rn.relu.f16x2 $0, $1, $2, $3;", "=r,r,r,r",
        [pairs, narrowing[:, None], top[:, None]], gl.int32, True, 1,
    )  # fmt: skip
    largest = gl.load(Line.to(gl.pointer_type(gl.float32)) + pairs.shape[1])
    return pairs, largest + (126.0 - _higher_half(top) * 2.0**24) * 0.125


@gluon.jit
def integer_weights(
    neg_logits: gl.tensor, seen: gl.tensor, scale: gl.tensor, Line: gl.tensor, OPERAND: gl.constexpr
) -> gl.tuple:
    """e4m3 weights that are 448 at each row's best key, and that key's logit in log2 units.

    An e4m3 byte is nearly 8 * log2 of its value, so the scaled score is already the weight.
    Logits lose their low 8 bits, which are quantisation noise, and travel two to a register.
    """
    ROWS: gl.constexpr = neg_logits.shape[0]
    N: gl.constexpr = neg_logits.shape[1]
    if seen is not None:
        neg_logits = gl.where(seen, neg_logits, MASKED_NEG_LOGIT)
    even, odd = _column_pairs(neg_logits)
    pairs = gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, 0x6521;", "=r,r,r", [even, odd], gl.int32, True, 1
    )
    lowest = gl.reduce(pairs, 1, _lower_pair)
    lowest = gl.minimum(lowest >> 16, lowest << 16 >> 16)
    minus_lowest = _unary("prmt.b32 $0, $1, $1, 0x1010;", -lowest)
    slope = gl.convert_layout(scale, lowest.type.layout, assert_trivial=True) * (-8.0 * 256.0)
    if Line is None:
        operands = [pairs, minus_lowest[:, None], _unary(TWICE_IN_HALVES, slope)[:, None]]
        pairs = gl.inline_asm_elementwise(PAIR_TO_BYTES, "=r,r,r,r", operands, gl.int32, True, 1)
    else:
        pairs, added = _biased_bytes(pairs, minus_lowest, slope, Line)
    if seen is not None:
        even_seen, odd_seen = _column_pairs(seen)
        pairs &= gl.where(even_seen, 0xFF, 0) | gl.where(odd_seen, 0xFF0000, 0)

    # V's keys are stored in this order too, so no weight has to change thread.
    ordered = gl.join(pairs, pairs).reshape([ROWS, N // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4])
    ordered = gl.convert_layout(ordered.reshape([ROWS, N]), OPERAND, assert_trivial=True)
    weights = gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $3, 0x6420;", "=r,r,r,r,r", [ordered], gl.int8, True, 4
    )
    best = gl.fma(lowest.to(gl.float32), -256.0, -127.5)
    best = gl.convert_layout(best, scale.type.layout, assert_trivial=True) * scale
    if Line is not None:
        best += gl.convert_layout(added, scale.type.layout, assert_trivial=True)
    return weights.to(gl.float8e4nv, bitcast=True), best


@gluon.jit
def follow_tile(row_max: gl.tensor, row_sum: gl.tensor, tile_max: gl.tensor) -> gl.tuple:
    """Move `row_max` to this tile's best key, so a flat tail keeps all of FP8's bits."""
    room = MAX_LOG2_SUM - _unary("lg2.approx.ftz.f32 $0, $1;", row_sum).to(gl.float32, bitcast=True)
    # A non-finite key has a scale of NaN, which reaches the output from here.
    rescale = gl.exp2(gl.minimum(row_max - tile_max, room, propagate_nan=tl.PropagateNan.ALL))
    return gl.maximum(tile_max, row_max - room), rescale


@gluon.jit
def fp16_weights(
    neg_logits: gl.tensor,
    seen: gl.tensor,
    scale: gl.tensor,
    log2_weight: gl.tensor,
    row_max: gl.tensor,
    acc: gl.tensor,
    OPERAND: gl.constexpr,
) -> gl.tuple:
    """float16 weights, their sums, and `acc` rescaled to the same `row_max`, which seldom moves."""
    if seen is not None:
        neg_logits = gl.where(seen, neg_logits, MASKED_NEG_LOGIT)
    lowest = gl.min(neg_logits, 1).to(gl.float32)
    tile_max = lowest * -scale
    if log2_weight is not None:
        tile_max += log2_weight
    new_max = gl.where(tile_max - row_max > RESCALE_THRESHOLD, tile_max, row_max)
    rescale = gl.exp2(row_max - new_max)
    factors = gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    WIDE: gl.constexpr = acc.shape[1] == 128
    acc = gl.inline_asm_elementwise(
        RESCALE_64 if WIDE else RESCALE_32, CONSTRAINTS_64 if WIDE else CONSTRAINTS_32,
        [acc, factors], gl.float32, True, acc.shape[1] // 2,
    )  # fmt: skip
    slope = gl.minimum(scale, STEEPEST_SLOPE)
    offset = gl.fma(lowest, slope, tile_max - new_max + LOG2_PEAK)
    weights = gl.exp2(gl.fma(neg_logits.to(gl.float32), -slope[:, None], offset[:, None]))
    if seen is not None:
        weights = gl.where(seen, weights, 0.0)
    narrow = gl.convert_layout(weights.to(gl.float16), OPERAND)
    return narrow, gl.sum(weights, 1), acc, new_max, rescale
