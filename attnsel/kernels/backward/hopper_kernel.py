"""The backward for sm90 in Gluon: one pass with INT8 logits and four 16-bit products.

A block holds one tile of keys and walks over the queries, in turns. Two warpgroups sum dK and dV
for 64 keys each. A third loads the queries, and adds each turn's dS.K to dQ in global memory.
Shared memory's bandwidth and the card's power limit its speed, before the tensor cores do.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnsel.kernels.forward.tile_lists import HEADER, list_of
from attnsel.kernels.hopper_ring import barriers, sync_warps, tma_add, tma_load
from attnsel.kernels.masking import EDGES, log2_bias, own_part, sees
from attnsel.kernels.numerics import STRIDE_UNIT
from attnsel.kernels.scheme import BACKWARD_TILE

M = gl.constexpr(BACKWARD_TILE)  # queries in a turn, and keys of a warpgroup
N = gl.constexpr(2 * BACKWARD_TILE)
LOGITS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))
SQUARE_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
COLUMN_LAYOUT = gl.constexpr(gl.SliceLayout(0, SQUARE_LAYOUT.value))


class _Walk(NamedTuple):
    """Over the blocks of queries of all the heads in a group."""

    first: gl.tensor
    group: gl.tensor
    blocks: gl.tensor  # of one head
    turns: gl.tensor
    offset: gl.tensor  # so that neighbouring tiles do not add to the same rows of dQ at once
    List: gl.tensor  # the blocks that a mask leaves visible, or None


@gluon.jit
def _block_of(turn: gl.tensor, walk: _Walk, CAUSAL: gl.constexpr) -> gl.tensor:
    if walk.List is not None:  # those on an edge come first
        whole, index = gl.load(walk.List + 1), (walk.turns - 1 - turn) // walk.group
        index = gl.where(index < whole, (index + walk.offset) % gl.maximum(whole, 1), index)
        return walk.first + turn % walk.group * walk.blocks + gl.load(walk.List + HEADER + index)
    elif CAUSAL:  # the blocks on the diagonal come first
        return walk.first + turn % walk.group * walk.blocks + turn // walk.group
    else:
        turn += walk.offset
        return walk.first + gl.where(turn < walk.turns, turn, turn - walk.turns)


@gluon.jit
def _load_turn(
    turn: gl.tensor, walk: _Walk, Sources: gl.tuple, ring: gl.tuple, CAUSAL: gl.constexpr
) -> None:
    QInt8, Q, G, Vectors = Sources
    narrow_queries, queries, gradients, vectors, filled = ring
    if turn < walk.turns:
        row, slot = _block_of(turn, walk, CAUSAL) * M, turn & 1
        arrival = filled.index(slot)
        narrow_bytes: gl.constexpr = QInt8.block_type.nbytes + Vectors.block_type.nbytes
        mbarrier.expect(arrival, narrow_bytes + 2 * Q.block_type.nbytes)
        tma_load(QInt8, [row, 0], arrival, narrow_queries.index(slot))
        tma_load(Vectors, [4 * row], arrival, vectors.index(slot))
        tma_load(G, [row, 0], arrival, gradients.index(slot))
        tma_load(Q, [row, 0], arrival, queries.index(slot))


@gluon.jit
def _sum_dq(
    walk: _Walk,
    Sources: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    DQSums: gl.base_value,
    outbox: gl.shared_memory_descriptor,
    key_scale: gl.tensor,
    CAUSAL: gl.constexpr,
) -> None:
    wide_keys, ds_tiles, written, taken = handover
    D: gl.constexpr = wide_keys.shape[1]
    for turn in range(walk.turns):
        slot = turn & 1
        mbarrier.wait(written.index(slot), turn >> 1 & 1)  # which also frees the ring's slot
        _load_turn(turn + 2, walk, Sources, ring, CAUSAL)
        dq = gl.zeros([M, D], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16]))
        ds = ds_tiles.index(slot).permute([1, 0])
        dq = warpgroup_mma(ds, wide_keys, dq, use_acc=False, is_async=True)
        dq = warpgroup_mma_wait(0, (dq,)) * key_scale
        tma.store_wait(0)
        sync_warps()
        mbarrier.arrive(taken.index(slot))
        # Each thread's fours lie beside its neighbours', so no banks conflict. `_finish_dq` sorts.
        by_thread = dq.reshape([4, 2, 8, D // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
        outbox.store(by_thread.reshape(outbox.shape))
        fence_async_shared()
        sync_warps()
        tma_add(DQSums, [_block_of(turn, walk, CAUSAL) * outbox.shape[0], 0], outbox)
    tma.store_wait(0)


@gluon.jit
def _take_turn(
    sums: gl.tuple,
    turn: gl.tensor,
    own: gl.tuple,
    seen: gl.tensor,
    ring: gl.tuple,
    handover: gl.tuple,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Tiles are transposed, with a row for each key. Registers hold one in float32 at a time."""
    dk, dv = sums
    key, value, logit_scale, bias = own
    narrow_queries, queries, gradients, vectors, filled = ring
    _, ds_tiles, written, taken = handover
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    slot, phase = turn & 1, turn >> 1 & 1
    gradient, vector = gradients.index(slot), vectors.index(slot)

    mbarrier.wait(filled.index(slot), phase)
    logits = gl.zeros([M, M], gl.int32, LOGITS_LAYOUT)
    query = narrow_queries.index(slot).permute([1, 0])
    logits = warpgroup_mma(key, query, logits, use_acc=False, is_async=True)
    slope = vector.slice(0, M).load(COLUMN_LAYOUT) * logit_scale
    logits = gl.convert_layout(warpgroup_mma_wait(0, (logits,)), SQUARE_LAYOUT, assert_trivial=True)
    neg_lse = vector.slice(M, M).load(COLUMN_LAYOUT)
    p = gl.fma(logits.to(gl.float32), slope[None, :], neg_lse[None, :])
    p = gl.exp2(p if bias is None else p + bias)
    if seen is not None:
        p = gl.where(seen, p, 0.0)
    p = p.to(value.dtype)

    dp = gl.zeros([M, M], gl.float32, SQUARE_LAYOUT)
    dp = warpgroup_mma(value, gradient.permute([1, 0]), dp, use_acc=False, is_async=True)
    dp = warpgroup_mma_wait(0, (dp,)) - vector.slice(2 * M, M).load(COLUMN_LAYOUT)[None, :]
    if value.dtype == gl.bfloat16:
        ds = gl.inline_asm_elementwise(
            "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [p, dp.to(p.dtype)], p.dtype, True, 2
        )
    else:  # dP by itself may be too large for float16
        ds = (p.to(gl.float32) * dp).to(p.dtype)
    dv = warpgroup_mma(gl.convert_layout(p, OPERAND), gradient, dv, is_async=True)
    dk = warpgroup_mma(gl.convert_layout(ds, OPERAND), queries.index(slot), dk, is_async=True)

    mbarrier.wait(taken.index(slot), phase ^ 1)
    ds_tiles.index(slot).slice(GROUP * M, M).store(ds)
    dk, dv = warpgroup_mma_wait(0, (dk, dv))
    fence_async_shared()  # after the wait, or ptxas 12.8 crashes
    sync_warps()
    mbarrier.arrive(written.index(slot))
    return dk, dv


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
    walk: _Walk,
    tensors: gl.tuple,
    Order: gl.tensor,
    Mask: gl.tensor,
    buffers: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    GROUP: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    Tile, V, v_row, DK, DV, d_row, logit_scale, scale, first_key, count, length, head_dim = tensors
    key, value, wide_keys = buffers[0].index(GROUP), buffers[1].index(GROUP), handover[0]
    D: gl.constexpr = key.shape[1]
    tokens = (Order, first_key, count, head_dim)

    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [512 // D, D // 16], [4, 1], [1, 0])
    rows = GROUP * M + gl.arange(0, M, gl.SliceLayout(1, LAYOUT))[:, None]
    integers = gl.load(Tile + rows * D + gl.arange(0, D, gl.SliceLayout(0, LAYOUT))[None, :])
    Pointers, present = _token_pointers(tokens, V, v_row, GROUP, D)
    value.store(gl.load(Pointers, present, other=0.0))
    key.store(integers)
    wide_keys.slice(GROUP * M, M).store(integers.to(value.dtype))
    fence_async_shared()
    sync_warps()

    zeros = gl.zeros([M, D], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16]))
    keys = GROUP * M + gl.arange(0, M, gl.SliceLayout(1, SQUARE_LAYOUT))[:, None]
    if Mask is not None and walk.List is None:
        bias = log2_bias(Mask, first_key + keys, count)
    else:
        bias: gl.constexpr = None  # type: ignore[no-redef]
    sums, own = (zeros, zeros), (key, value, logit_scale, bias)
    if walk.List is None:
        diagonal = gl.minimum(N // M * walk.group, walk.turns) if CAUSAL else 0
        masked = gl.where(first_key + N > count, walk.turns, diagonal)
    else:
        masked = walk.turns - gl.load(walk.List + 1) * walk.group
    for turn in range(masked):
        places = gl.arange(0, M, COLUMN_LAYOUT)[None, :]
        if walk.List is None:
            seen = keys < count - first_key
            if CAUSAL:
                seen &= keys - turn // walk.group * M <= places
        else:
            places += _block_of(turn, walk, CAUSAL) % walk.blocks * M
            seen = sees(Mask + gl.minimum(places, length - 1) * EDGES, first_key + keys)
        sums = _take_turn(sums, turn, own, seen, ring, handover, GROUP)
    for turn in range(masked, walk.turns):
        sums = _take_turn(sums, turn, own, None, ring, handover, GROUP)

    for which in gl.static_range(2):
        # By way of V's buffer, so that each thread stores 16 bytes at a time.
        value.store((sums[0] * scale if which == 0 else sums[1]).to(value.dtype))
        Pointers, present = _token_pointers(tokens, DK if which == 0 else DV, d_row, GROUP, D)
        gl.store(Pointers, value.load(Pointers.type.layout), present)


@gluon.jit
def _pair(Source: gl.base_value) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = Source.block_type.shape
    return gl.allocate_shared_memory(Source.dtype, [2, shape[0], shape[1]], Source.layout)


@gluon.jit(
    do_not_specialize=[
        *("group", "kv_heads", "length", "key_length", "tiles"),
        *("v_batch", "v_head", "v_row", "d_batch", "d_head", "d_row"),
    ]
)
def bwd_kernel(
    QInt8: gl.base_value,
    Q: gl.base_value,
    G: gl.base_value,
    Vectors: gl.base_value,
    DQSums: gl.base_value,
    K: gl.tensor,
    KScale: gl.tensor,
    Order: gl.tensor,
    Counts: gl.tensor,
    Mask: gl.tensor,
    Lists: gl.tensor,
    V: gl.tensor,
    DK: gl.tensor,
    DV: gl.tensor,
    scale: gl.float32,
    log2_scale: gl.float32,
    group: gl.int32,
    kv_heads: gl.int32,
    length: gl.int32,
    key_length: gl.int32,
    tiles: gl.int32,
    v_batch: gl.int64, v_head: gl.int64, v_row: gl.int64,
    d_batch: gl.int64, d_head: gl.int64, d_row: gl.int64,
    HEAD_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = Q.block_type.shape[1]
    batch_head, first_key = gl.program_id(0) // tiles, gl.program_id(0) % tiles * N
    batch, head = batch_head // kv_heads, batch_head % kv_heads
    count = key_length if Counts is None else gl.load(Counts + batch)
    if first_key >= count:
        return
    blocks = gl.cdiv(length, M)
    skipped = gl.minimum(first_key // M, blocks) if CAUSAL else 0
    turns = (blocks - skipped) * group
    if Lists is not None:
        Lists = list_of(Lists, batch * tiles + first_key // N, blocks)
        turns = gl.load(Lists + 2) * group
    if Mask is not None:
        Mask = own_part(Mask, batch, length, key_length)
    offset = gl.program_id(0) % 32 % (blocks * group)
    walk = _Walk(batch_head * group * blocks + skipped, group, blocks, turns, offset, Lists)

    vectors = gl.allocate_shared_memory(gl.float32, [2, 4 * M], Vectors.layout)
    ring = (_pair(QInt8), _pair(Q), _pair(G), vectors, barriers(2, 1))
    wide_keys = gl.allocate_shared_memory(Q.dtype, [N, D], Q.layout)
    ds_tiles = gl.allocate_shared_memory(Q.dtype, [2, N, M], Q.layout)
    handover = (wide_keys, ds_tiles, barriers(2, 2), barriers(2, 1))
    buffers, Sources = (_pair(QInt8), _pair(Q)), (QInt8, Q, G, Vectors)
    outbox = gl.allocate_shared_memory(gl.float32, DQSums.block_type.shape, DQSums.layout)
    fence_async_shared()
    sync_warps()
    for turn in gl.static_range(2):
        _load_turn(gl.to_tensor(turn), walk, Sources, ring, CAUSAL)

    key_scale = gl.load(KScale + gl.program_id(0))
    if Order is not None:
        Order += batch.to(gl.int64) * key_length
    start = (batch * d_batch + head * d_head) * STRIDE_UNIT
    tensors = (
        K + gl.program_id(0).to(gl.int64) * (N * D),
        V + (batch * v_batch + head * v_head) * STRIDE_UNIT, v_row, DK + start, DV + start, d_row,
        key_scale * log2_scale, scale, first_key, count, length,
        gl.to_tensor(HEAD_DIM // STRIDE_UNIT),
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_sum_dq, (walk, Sources, ring, handover, DQSums, outbox, key_scale, CAUSAL)),
            (_sum_dkv, (walk, tensors, Order, Mask, buffers, ring, handover, 0, CAUSAL)),
            (_sum_dkv, (walk, tensors, Order, Mask, buffers, ring, handover, 1, CAUSAL)),
        ],
        [4, 4],
        [200, 200],
    )
