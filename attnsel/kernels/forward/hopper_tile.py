"""One warpgroup's work on one tile of keys in the Hopper kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnsel.kernels.forward.hopper_items import GROUPS, ROWS, N
from attnsel.kernels.forward.hopper_softmax import follow_tile, fp16_weights, integer_weights
from attnsel.kernels.hopper_ring import next_stage
from attnsel.kernels.masking import with_bias
from attnsel.kernels.numerics import FLOAT_BIAS_BITS

LOGITS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
ROW_LAYOUT = gl.constexpr(gl.SliceLayout(1, LOGITS_LAYOUT.value))
SUM_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a


@gluon.jit
def _await_baton(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, GROUP: gl.constexpr) -> None:
    """The warpgroups start the longest P.V in turns, so that the others' softmax overlaps it."""
    _, _, values, _, _, batons = ring
    if batons is not None:
        tiles = stage + phase * values.shape[0] + (1 if GROUP == 0 else 0)
        mbarrier.wait(batons.index(GROUP), tiles & 1)


@gluon.jit
def _pass_baton(ring: gl.tuple, GROUP: gl.constexpr) -> None:
    batons = ring[5]
    if batons is not None:
        mbarrier.arrive(batons.index((GROUP + 1) % GROUPS))


@gluon.jit
def skip_tile(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """One that only the other warpgroups need."""
    keys, _, _, filled, freed, _ = ring
    mbarrier.wait(filled.index(stage), phase)
    mbarrier.arrive(freed.index(stage))
    _await_baton(ring, stage, phase, GROUP)
    _pass_baton(ring, GROUP)
    return next_stage(stage, phase, keys.shape[0])


@gluon.jit
def attend_tile(
    state: gl.tuple,
    own: gl.tuple,
    ring: gl.tuple,
    KeyScale: gl.tensor,  # read only if the ring has no scales
    seen: gl.tensor,
    log2_weight: gl.tensor,  # of the whole tile, in each row
    bias: gl.tensor,  # for FP8, a pointer to the tile's line of `hopper_bias`
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Add the tile to the running sums, which are relative to `row_max`."""
    acc, row_sum, row_max, stage, phase = state
    query, query_scale, ones = own
    keys, key_scales, values, filled, freed, _ = ring
    LAYOUT: gl.constexpr = acc.type.layout

    if key_scales is None:
        key_scale = gl.load(KeyScale)
    mbarrier.wait(filled.index(stage), phase)
    neg_logits = gl.zeros([ROWS, N], gl.int32, LOGITS_LAYOUT)
    key = keys.index(stage).permute([1, 0])
    neg_logits = warpgroup_mma(query, key, neg_logits, use_acc=False, is_async=True)
    if key_scales is not None:
        key_scale = key_scales.index(stage).load(ROW_LAYOUT)
    neg_logits, scale = warpgroup_mma_wait(0, (neg_logits,)), query_scale * key_scale

    if values.dtype == gl.float16:
        if bias is not None:
            neg_logits, scale, log2_weight = with_bias(neg_logits.to(gl.float32), scale, bias)
            neg_logits -= FLOAT_BIAS_BITS
        weights, tile_sum, acc, row_max, rescale = fp16_weights(
            neg_logits, seen, scale, log2_weight, row_max, acc, gl.DotOperandLayout(0, LAYOUT, 2)
        )
        _await_baton(ring, stage, phase, GROUP)
        acc = warpgroup_mma(weights, values.index(stage), acc, is_async=True)
        _pass_baton(ring, GROUP)
        row_sum = gl.fma(row_sum, rescale, tile_sum)
        acc = warpgroup_mma_wait(0, (acc,))
        mbarrier.arrive(freed.index(stage))
    else:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 4)
        weights, tile_max = integer_weights(neg_logits, seen, scale, bias, OPERAND)
        if log2_weight is not None:
            tile_max += log2_weight
        # FP8 tensor cores keep too few bits for a long sum, so each tile starts from zero.
        value = values.index(stage).permute([1, 0])
        product = warpgroup_mma(weights, value, gl.zeros_like(acc), use_acc=False, is_async=True)
        # A product with ones sums the weights as they were rounded, and costs no instructions.
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, SUM_LAYOUT, 4))
        sums = gl.zeros([ROWS, 8], gl.float32, SUM_LAYOUT)
        sums = warpgroup_mma(weights, ones.permute([1, 0]), sums, use_acc=False, is_async=True)
        row_max, rescale = follow_tile(row_max, row_sum, tile_max)
        product, sums = warpgroup_mma_wait(0, (product, sums))
        mbarrier.arrive(freed.index(stage))
        acc = gl.fma(acc, gl.convert_layout(rescale, gl.SliceLayout(1, LAYOUT))[:, None], product)
        tile_sum = gl.reduce(gl.split(sums.reshape([ROWS, 4, 2]))[0], 1, _either)
        row_sum = gl.fma(row_sum, rescale, gl.convert_layout(tile_sum, ROW_LAYOUT))

    stage, phase = next_stage(stage, phase, keys.shape[0])
    return acc, row_sum, row_max, stage, phase
