"""The backward for sm90 in Gluon: one pass with INT8 logits and four 16-bit products.

A block holds one tile of keys and walks over the queries, in turns. Two warpgroups sum dK and dV
for 64 keys each. A third loads the queries, and adds each turn's dS.K to dQ in global memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnsel.kernels.hopper_ring import barriers, next_stage, sync_warps, tma_load
from attnsel.kernels.numerics import STRIDE_UNIT
from attnsel.kernels.scheme import BACKWARD_TILE

M = gl.constexpr(BACKWARD_TILE)  # queries in a turn, and keys of a warpgroup
N = gl.constexpr(2 * BACKWARD_TILE)
STAGES = gl.constexpr(3)
LOGITS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))
SQUARE_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
COLUMN_LAYOUT = gl.constexpr(gl.SliceLayout(0, SQUARE_LAYOUT.value))

# A thread adds its 32 sums four at a time, beside its neighbours' fours. `finish_dq` reorders them.
ADD_SUMS = gl.constexpr(
    "".join(
        f"red.global.add.v4.f32 [$8+{512 * i}], {{${40 + i}, ${41 + i}, ${42 + i}, ${43 + i}}};"
        for i in range(0, 32, 4)
    )
)
ADD_CONSTRAINTS = gl.constexpr(",".join(["=r"] * 8 + ["l"] * 32 + ["f"] * 32))


@gluon.jit
def _place(turn: gl.tensor, walk: gl.tuple) -> gl.tensor:
    """Which block of queries a turn takes. The heads of a group follow each other."""
    first, group, blocks, _, shift = walk
    return first + turn % group * blocks + (turn // group + shift) % blocks


@gluon.jit
def _load_turn(turn: gl.tensor, walk: gl.tuple, Sources: gl.tuple, ring: gl.tuple) -> None:
    QInt8, Q, G, Vectors = Sources
    narrow_queries, queries, gradients, vectors, filled = ring
    if turn < walk[3]:
        place, stage = _place(turn, walk), turn % STAGES
        arrival = filled.index(stage)
        mbarrier.expect(arrival, QInt8.block_type.nbytes + 2 * Q.block_type.nbytes + 3 * 4 * M)
        tma_load(QInt8, [place * M, 0], arrival, narrow_queries.index(turn % 2))
        for each in gl.static_range(3):
            tma_load(Vectors, [(3 * place + each) * M], arrival, vectors.index(turn % 2 * 3 + each))
        tma_load(G, [place * M, 0], arrival, gradients.index(stage))
        tma_load(Q, [place * M, 0], arrival, queries.index(stage))


@gluon.jit
def _sum_dq(
    walk: gl.tuple,
    Sources: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    DQSums: gl.tensor,
    key_scale: gl.tensor,
    X: gl.constexpr,
) -> None:
    wide_keys, ds_tiles, written, taken = handover
    PARTS: gl.constexpr = wide_keys.shape[0]
    rows = gl.arange(0, M, gl.SliceLayout(1, SQUARE_LAYOUT))[:, None]
    threads = rows // 16 * 32 + rows % 8 * 4 + gl.arange(0, 64, COLUMN_LAYOUT)[None, :] % 8 // 2
    for turn in range(walk[3]):
        mbarrier.wait(written.index(turn % 2), turn // 2 % 2)
        # Both warpgroups are past this turn's logits and the last turn's products.
        _load_turn(turn + 2, walk, Sources, ring)
        ds = ds_tiles.index(turn % 2).permute([1, 0])
        # Unrolled, the parts would be in flight together, and there are no registers for that.
        for part in tl.range(PARTS + (walk[3] < 0).to(gl.int32)):
            dq = gl.zeros([M, 64], gl.float32, SQUARE_LAYOUT)
            dq = warpgroup_mma(ds, wide_keys.index(part), dq, use_acc=False, is_async=True)
            dq = warpgroup_mma_wait(0, (dq,)) * key_scale
            Sums = DQSums + (_place(turn, walk).to(gl.int64) * PARTS + part) * (M * 64)
            if (X & 4) == 0 or key_scale == 123.0:
                gl.inline_asm_elementwise(
                    ADD_SUMS, ADD_CONSTRAINTS, [(Sums + 4 * threads).to(gl.int64), dq], gl.int8, False, 32
                )
        sync_warps()
        mbarrier.arrive(taken.index(turn % 2))


@gluon.jit
def _turn(
    state: gl.tuple,
    turn: gl.tensor,
    own: gl.tuple,
    seen: gl.tensor,
    ring: gl.tuple,
    handover: gl.tuple,
    GROUP: gl.constexpr,
    X: gl.constexpr,
) -> gl.tuple:
    """Tiles are transposed, with a row for each key."""
    dk, dv, stage, phase = state
    key, value, logit_scale = own
    narrow_queries, queries, gradients, vectors, filled = ring
    _, ds_tiles, written, taken = handover
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    slot, gradient = turn & 1, gradients.index(stage)

    mbarrier.wait(filled.index(stage), phase)
    logits = gl.zeros([M, M], gl.int32, LOGITS_LAYOUT)
    query = narrow_queries.index(slot).permute([1, 0])
    logits = warpgroup_mma(key, query, logits, use_acc=False, is_async=True)
    slope = vectors.index(3 * slot).load(COLUMN_LAYOUT) * logit_scale
    logits = gl.convert_layout(warpgroup_mma_wait(0, (logits,)), SQUARE_LAYOUT, assert_trivial=True)
    neg_lse = vectors.index(3 * slot + 1).load(COLUMN_LAYOUT)
    p = gl.exp2(gl.fma(logits.to(gl.float32), slope[None, :], neg_lse[None, :]))
    if seen is not None:
        p = gl.where(seen, p, 0.0)
    p = p.to(value.dtype)

    if X & 2:
        dp = warpgroup_mma(key, narrow_queries.index(1 - slot).permute([1, 0]), gl.zeros([M, M], gl.int32, LOGITS_LAYOUT), use_acc=False, is_async=True)
    else:
        dp = gl.zeros([M, M], gl.float32, SQUARE_LAYOUT)
        dp = warpgroup_mma(value, gradient.permute([1, 0]), dp, use_acc=False, is_async=True)
    if X & 1:
        dv = warpgroup_mma(gl.convert_layout(p, OPERAND), gradient, dv, is_async=True)
    dp = warpgroup_mma_wait(X & 1, (dp,))
    if X & 2:
        dp = gl.convert_layout(dp, SQUARE_LAYOUT).to(gl.float32)
    dp -= vectors.index(3 * slot + 2).load(COLUMN_LAYOUT)[None, :]
    if value.dtype == gl.bfloat16:
        ds = gl.inline_asm_elementwise(
            "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [p, dp.to(p.dtype)], p.dtype, True, 2
        )
    else:  # dP by itself may be too large for float16
        ds = (p.to(gl.float32) * dp).to(p.dtype)
    if (X & 1) == 0:
        dv = warpgroup_mma(gl.convert_layout(p, OPERAND), gradient, dv, is_async=True)
    dk = warpgroup_mma(gl.convert_layout(ds, OPERAND), queries.index(stage), dk, is_async=True)

    mbarrier.wait(taken.index(slot), (turn >> 1 & 1) ^ 1)
    ds_tiles.index(slot).slice(GROUP * M, M).store(ds)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(written.index(slot))
    dk, dv = warpgroup_mma_wait(0, (dk, dv))
    stage, phase = next_stage(stage, phase, STAGES)
    return dk, dv, stage, phase


@gluon.jit
def _token_pointers(
    tokens: gl.tuple, Head: gl.tensor, row_stride: gl.tensor, GROUP: gl.constexpr, D: gl.constexpr
) -> gl.tuple:
    """To a warpgroup's rows of a head of v, dk or dv; and which elements exist."""
    Order, first_key, count, head_dim = tokens
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // D, D // 8], [4, 1], [1, 0])
    places = first_key + GROUP * M + gl.arange(0, M, gl.SliceLayout(1, LAYOUT))
    rows = places if Order is None else gl.load(Order + places, places < count, other=0)
    channels = gl.arange(0, D, gl.SliceLayout(0, LAYOUT))[None, :]
    present = (places < count)[:, None] & (channels < head_dim * STRIDE_UNIT)
    return Head + (rows * row_stride * STRIDE_UNIT)[:, None] + channels, present


@gluon.jit
def _sum_dkv(
    walk: gl.tuple,
    tensors: gl.tuple,
    Order: gl.tensor,
    buffers: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    GROUP: gl.constexpr,
    CAUSAL: gl.constexpr,
    X: gl.constexpr,
) -> None:
    Tile, V, v_row, DK, DV, d_row, logit_scale, scale, first_key, count, head_dim = tensors
    key, value, wide_keys = buffers[0].index(GROUP), buffers[1].index(GROUP), handover[0]
    _, group, _, turns, _ = walk
    D: gl.constexpr = key.shape[1]
    tokens = (Order, first_key, count, head_dim)

    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    places = GROUP * M + gl.arange(0, M, gl.SliceLayout(1, LAYOUT))[:, None]
    Pointers, present = _token_pointers(tokens, V, v_row, GROUP, D)
    loaded = gl.load(Pointers, present, other=0.0)
    for part in gl.static_range(D // 64):
        channels = part * 64 + gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
        integers = gl.load(Tile + places * D + channels)
        wide_keys.index(part).slice(GROUP * M, M).store(integers.to(value.dtype))
    WHOLE: gl.constexpr = gl.BlockedLayout([1, 16], [512 // D, D // 16], [4, 1], [1, 0])
    rows = GROUP * M + gl.arange(0, M, gl.SliceLayout(1, WHOLE))[:, None]
    key.store(gl.load(Tile + rows * D + gl.arange(0, D, gl.SliceLayout(0, WHOLE))[None, :]))
    value.store(loaded)
    fence_async_shared()
    sync_warps()

    zeros = gl.zeros([M, D], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16]))
    state, own = (zeros, zeros, gl.to_tensor(0), gl.to_tensor(0)), (key, value, logit_scale)
    diagonal = gl.minimum(N // M * group, turns) if CAUSAL else 0
    masked = gl.where(first_key + N > count, turns, diagonal)
    for turn in range(masked):
        keys = GROUP * M + gl.arange(0, M, gl.SliceLayout(1, SQUARE_LAYOUT))[:, None]
        seen = keys < count - first_key
        if CAUSAL:
            seen &= keys - turn // group * M <= gl.arange(0, M, COLUMN_LAYOUT)[None, :]
        state = _turn(state, turn, own, seen, ring, handover, GROUP, X)
    for turn in range(masked, turns):
        state = _turn(state, turn, own, None, ring, handover, GROUP, X)

    for which in gl.static_range(2):
        # By way of V's buffer, so that each thread stores 16 bytes at a time.
        value.store((state[0] * scale if which == 0 else state[1]).to(value.dtype))
        Pointers, present = _token_pointers(tokens, DK if which == 0 else DV, d_row, GROUP, D)
        gl.store(Pointers, value.load(Pointers.type.layout), present)


@gluon.jit
def _stack(count: gl.constexpr, Source: gl.base_value) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = Source.block_type.shape
    return gl.allocate_shared_memory(Source.dtype, [count, shape[0], shape[1]], Source.layout)


@gluon.jit(
    do_not_specialize=[
        *("group", "kv_heads", "blocks", "key_length", "tiles"),
        *("v_batch", "v_head", "v_row", "d_batch", "d_head", "d_row"),
    ]
)
def bwd_kernel(
    QInt8: gl.base_value,
    Q: gl.base_value,
    G: gl.base_value,
    Vectors: gl.base_value,
    DQSums: gl.tensor,
    K: gl.tensor,
    KScale: gl.tensor,
    Order: gl.tensor,
    Counts: gl.tensor,
    V: gl.tensor,
    DK: gl.tensor,
    DV: gl.tensor,
    scale: gl.float32,
    log2_scale: gl.float32,
    group: gl.int32,
    kv_heads: gl.int32,
    blocks: gl.int32,
    key_length: gl.int32,
    tiles: gl.int32,
    v_batch: gl.int64, v_head: gl.int64, v_row: gl.int64,
    d_batch: gl.int64, d_head: gl.int64, d_row: gl.int64,
    HEAD_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    X: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = Q.block_type.shape[1]
    batch_head, first_key = gl.program_id(0) // tiles, gl.program_id(0) % tiles * N
    batch, head = batch_head // kv_heads, batch_head % kv_heads
    count = key_length if Counts is None else gl.load(Counts + batch)
    if first_key >= count:
        return
    skipped = gl.minimum(first_key // M, blocks) if CAUSAL else 0
    walk = (batch_head * group * blocks + skipped, group, blocks, (blocks - skipped) * group, gl.program_id(0) % 32 * (X >> 4))

    # INT8 queries and the vectors are needed for half a turn only, so two slots are enough.
    vectors = gl.allocate_shared_memory(gl.float32, [2 * 3, M], Vectors.layout)
    ring = (_stack(2, QInt8), _stack(STAGES, Q), _stack(STAGES, G), vectors, barriers(STAGES, 1))
    wide_keys = gl.allocate_shared_memory(Q.dtype, [D // 64, N, 64], Q.layout)
    ds_tiles = gl.allocate_shared_memory(Q.dtype, [2, N, M], Q.layout)
    handover = (wide_keys, ds_tiles, barriers(2, 2), barriers(2, 1))
    buffers, Sources = (_stack(2, QInt8), _stack(2, Q)), (QInt8, Q, G, Vectors)
    fence_async_shared()
    sync_warps()
    for turn in gl.static_range(2):
        _load_turn(gl.to_tensor(turn), walk, Sources, ring)

    key_scale = gl.load(KScale + gl.program_id(0))
    if Order is not None:
        Order += batch.to(gl.int64) * key_length
    start = (batch * d_batch + head * d_head) * STRIDE_UNIT
    tensors = (
        K + gl.program_id(0).to(gl.int64) * (N * D),
        V + (batch * v_batch + head * v_head) * STRIDE_UNIT, v_row, DK + start, DV + start, d_row,
        key_scale * log2_scale, scale, first_key, count, gl.to_tensor(HEAD_DIM // STRIDE_UNIT),
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_sum_dq, (walk, Sources, ring, handover, DQSums, key_scale, X)),
            (_sum_dkv, (walk, tensors, Order, buffers, ring, handover, 0, CAUSAL, X)),
            (_sum_dkv, (walk, tensors, Order, buffers, ring, handover, 1, CAUSAL, X)),
        ],
        [4, 4],
        [216, 216],
    )
