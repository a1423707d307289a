"""INT8 attention for sm90 in Gluon: a persistent grid of one loader and three warpgroups."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from attnsel.kernels.forward import hopper_bias, hopper_schedule
from attnsel.kernels.forward.hopper_items import (
    GROUPS,
    ROWS,
    N,
    Sizes,
    keys_of,
    locate,
    row_pointers,
)
from attnsel.kernels.forward.hopper_query import QUERY_LAYOUT, quantise_query, shared_rotation
from attnsel.kernels.forward.hopper_softmax import LOG2_PEAK
from attnsel.kernels.forward.hopper_tile import LOGITS_LAYOUT, ROW_LAYOUT, attend_tile, skip_tile
from attnsel.kernels.forward.quantise import Operands, wide_strides
from attnsel.kernels.forward.tile_lists import HEADER, TileLists, list_of, log2_weight, masks_of
from attnsel.kernels.hopper_ring import barriers, descriptor, next_stage, sync_warps, tma_load
from attnsel.kernels.masking import EDGES, log2_bias, own_part, sees_in_tile
from attnsel.kernels.program import Recorder
from attnsel.kernels.rotation import QUERY_NORM_LIMIT

WARP_LAYOUT = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))


@gluon.jit
def _load_tiles(
    Sources: gl.tuple,
    ring: gl.tuple,
    sizes: Sizes,
    Counts: gl.tensor,
    Lists: gl.tensor,
    CAUSAL: gl.constexpr,
) -> None:
    K, KScale, V = Sources
    keys, key_scales, values, filled, freed, _ = ring
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), sizes.items, gl.num_programs(0)):
        batch_head, _first_row, end_row = locate(item, sizes, Lists, CAUSAL)
        kv_batch_head, count = keys_of(batch_head, sizes, Counts)
        needed = gl.cdiv(gl.minimum(count, end_row) if CAUSAL else count, N)
        if Lists is not None:
            List = list_of(Lists, item, sizes.tiles)
            needed = gl.load(List + 2)
        for index in range(needed):
            tile = index if Lists is None else gl.load(List + HEADER + index)
            tile += kv_batch_head * sizes.tiles
            arrival, key_scale = filled.index(stage), gl.load(KScale + tile)
            mbarrier.wait(freed.index(stage), phase)
            if key_scales is not None:
                key_scales.index(stage).store(gl.full([ROWS], key_scale, gl.float32, WARP_LAYOUT))
                sync_warps()
            mbarrier.expect(arrival, K.block_type.nbytes + V.block_type.nbytes)
            tma_load(K, [tile * N, 0], arrival, keys.index(stage))
            tma_load(V, [tile * values.shape[1], 0], arrival, values.index(stage))
            stage, phase = next_stage(stage, phase, keys.shape[0])


@gluon.jit
def _load_query(
    item: gl.tensor,
    Query: gl.tuple,
    sizes: Sizes,
    Lists: gl.tensor,
    QueryOrder: gl.tensor,
    GROUP: gl.constexpr,
    D: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> gl.tensor:
    batch_head, first_row, end_row = locate(item, sizes, Lists, CAUSAL)
    span = (batch_head, first_row + GROUP * ROWS, gl.where(item < sizes.items, end_row, 0))
    Rows, present = row_pointers(Query, sizes, QueryOrder, span, D, HEAD_DIM, QUERY_LAYOUT)
    return gl.load(Rows, present, other=0.0)


@gluon.jit
def _attend_rows(
    shared: gl.tuple,
    Counts: gl.tensor,
    Lse: gl.tensor,
    Lists: gl.tensor,
    Seen: gl.tensor,
    QueryOrder: gl.tensor,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    """One warpgroup's 64 rows of each item."""
    tensors, buffers, ring, sizes = shared
    Query, log2_scale, KScale, VAffine, KAffine, Output = tensors
    queries, rotation, ones = buffers
    keys, values = ring[0], ring[2]
    D: gl.constexpr = keys.shape[2]
    DEPTH: gl.constexpr = 16 if values.dtype == gl.float16 else 32
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, DEPTH])
    NORM_LIMIT: gl.constexpr = None if values.dtype == gl.float16 else QUERY_NORM_LIMIT
    STORE_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // D, D // 8], [4, 1], [1, 0])

    stage, phase, first = gl.to_tensor(0), gl.to_tensor(0), gl.program_id(0)
    loaded = _load_query(first, Query, sizes, Lists, QueryOrder, GROUP, D, HEAD_DIM, CAUSAL)
    for item in range(first, sizes.items, gl.num_programs(0)):
        batch_head, first_row, end_row = locate(item, sizes, Lists, CAUSAL)
        first_row += GROUP * ROWS
        kv_batch_head, count = keys_of(batch_head, sizes, Counts)
        Gains = KAffine + kv_batch_head.to(gl.int64) * 2 * D
        narrow, query_scale = quantise_query(loaded, Gains, rotation, log2_scale, NORM_LIMIT)
        query_scale = gl.convert_layout(query_scale, ROW_LAYOUT, assert_trivial=True)
        own = (queries.index(GROUP), query_scale, ones)
        queries.index(GROUP).store(narrow)
        fence_async_shared()
        if Lists is None:
            streamed = gl.cdiv(gl.minimum(count, end_row) if CAUSAL else count, N)
            own_count = gl.where(first_row < end_row, count, 0)
            whole = (gl.minimum(own_count, first_row) if CAUSAL else own_count) // N
            needed = gl.cdiv(gl.minimum(own_count, first_row + ROWS) if CAUSAL else own_count, N)
        else:
            List = list_of(Lists, item, sizes.tiles)
            whole, needed = gl.load(List + 1), gl.load(List + 2)
            streamed = needed
        scales = KScale + kv_batch_head * sizes.tiles

        zeros = gl.zeros([ROWS], gl.float32, ROW_LAYOUT)
        state = (gl.zeros([ROWS, D], gl.float32, LAYOUT), zeros, zeros - float("inf"), stage, phase)
        for index in range(whole):
            state = attend_tile(state, own, ring, scales + index, None, None, None, GROUP)
        for index in range(whole, needed):
            places = gl.arange(0, N, gl.SliceLayout(0, LOGITS_LAYOUT))[None, :]
            rows = first_row + gl.arange(0, ROWS, ROW_LAYOUT)[:, None]
            if Lists is None:
                visible = gl.minimum(rows + 1, count) if CAUSAL else rows * 0 + count
                seen = places < visible - index * N
                state = attend_tile(state, own, ring, scales + index, seen, None, None, GROUP)
            elif QueryOrder is not None:
                Masks = masks_of(Seen, item, sizes.tiles, sizes.key_length, N)
                seen = gl.load(Masks + (index - whole) * N + places) != rows * 0
                weight = log2_weight(gl.load(List + HEADER + index), sizes.key_length, N)
                state = attend_tile(state, own, ring, scales, seen, weight, None, GROUP)
            elif Seen.dtype.element_ty == gl.float16:
                line = batch_head // sizes.heads * sizes.tiles + gl.load(List + HEADER + index)
                Line = Seen + line.to(gl.int64) * hopper_bias.WIDTH
                state = attend_tile(state, own, ring, scales, None, None, Line, GROUP)
            else:
                Mask = own_part(
                    Seen, batch_head // sizes.heads, sizes.query_length, sizes.key_length
                )
                first_key = gl.load(List + HEADER + index) * N
                if Seen.dtype.element_ty == gl.int32:
                    own_rows = first_row + gl.arange(0, ROWS, ROW_LAYOUT)
                    Edges = Mask + gl.minimum(own_rows, sizes.query_length - 1) * EDGES
                    seen, weight = sees_in_tile(Edges, first_key, places)
                    state = attend_tile(state, own, ring, scales, seen, weight, None, GROUP)
                else:
                    bias = log2_bias(Mask, first_key + places, sizes.key_length)
                    state = attend_tile(state, own, ring, scales, None, None, bias, GROUP)
        acc, row_sum, row_max, stage, phase = state
        for _tile in range(needed, streamed):
            stage, phase = skip_tile(ring, stage, phase, GROUP)

        if Lse is not None:
            lse_rows = first_row + gl.arange(0, ROWS, ROW_LAYOUT)
            lse = row_max + gl.log2(row_sum) - (LOG2_PEAK if values.dtype == gl.float16 else 0.0)
            start = batch_head.to(gl.int64) * sizes.query_length
            gl.store(Lse + start + lse_rows, lse, lse_rows < end_row)
        # A row with no key gives zeros, and a non-finite query gives NaN.
        inverse = 1.0 / gl.where(row_sum == 0, 1.0, row_sum) + 0.0 * query_scale
        affine = (
            VAffine
            + kv_batch_head.to(gl.int64) * 2 * D
            + gl.arange(0, D, gl.SliceLayout(0, LAYOUT))
        )
        acc *= gl.convert_layout(inverse, gl.SliceLayout(1, LAYOUT))[:, None]
        result = gl.fma(acc, gl.load(affine)[None, :], gl.load(affine + D)[None, :])
        if Lists is not None and QueryOrder is None:
            result *= gl.convert_layout((row_sum != 0).to(gl.float32), gl.SliceLayout(1, LAYOUT))[
                :, None
            ]
        result = gl.convert_layout(result.to(Output[0].dtype.element_ty), STORE_LAYOUT)
        upcoming = item + gl.num_programs(0)
        loaded = _load_query(upcoming, Query, sizes, Lists, QueryOrder, GROUP, D, HEAD_DIM, CAUSAL)
        span = (batch_head, first_row, end_row)
        Rows, present = row_pointers(Output, sizes, QueryOrder, span, D, HEAD_DIM, STORE_LAYOUT)
        gl.store(Rows, result, present)


@gluon.jit(
    do_not_specialize=[
        *("heads", "kv_heads", "query_length", "key_length", "tiles"),
        *("items", "wide_heads", "narrow_groups"),
        *("q_batch", "q_head", "q_row", "o_batch", "o_head", "o_row"),
    ]
)
def _fwd_kernel(
    Q: gl.tensor,
    log2_scale: gl.float32,
    K: gl.base_value,
    KScale: gl.tensor,
    V: gl.base_value,
    VAffine: gl.tensor,
    KAffine: gl.tensor,
    Counts: gl.tensor,
    kv_heads: gl.int32,
    key_length: gl.int32,
    tiles: gl.int32,
    Out: gl.tensor,
    Lse: gl.tensor,
    Lists: gl.tensor,  # this and the next two are a `TileLists`, or None
    Seen: gl.tensor,
    QueryOrder: gl.tensor,
    heads: gl.int32,
    query_length: gl.int32,
    items: gl.int32,
    wide_heads: gl.int32,
    narrow_groups: gl.int32,
    q_batch: gl.int64,
    q_head: gl.int64,
    q_row: gl.int64,
    o_batch: gl.int64,
    o_head: gl.int64,
    o_row: gl.int64,
    HEAD_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    D: gl.constexpr = K.block_type.shape[1]
    queries = gl.allocate_shared_memory(gl.int8, [GROUPS, ROWS, D], K.layout)
    keys = gl.allocate_shared_memory(gl.int8, [STAGES, N, D], K.layout)
    if Lists is not None or V.dtype == gl.float16:  # no registers are left for a scale's address
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        key_scales = gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], PLAIN)
    else:
        key_scales: gl.constexpr = None  # type: ignore[no-redef]
    value_shape: gl.constexpr = V.block_type.shape
    values = gl.allocate_shared_memory(V.dtype, [STAGES, value_shape[0], value_shape[1]], V.layout)
    filled, freed = barriers(STAGES, 1), barriers(STAGES, GROUPS)
    # Ones in e4m3. Triton 3.6 miscompiles an FP8 constant that is made from a float.
    one = gl.full([8, N], 0x38, gl.int8, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(
        gl.float8e4nv, [8, N], gl.NVMMASharedLayout(128, 8), one.to(gl.float8e4nv, bitcast=True)
    )
    buffers = (queries, shared_rotation(Q.dtype.element_ty), ones)
    if V.dtype == gl.float16 and D == 128:
        batons = barriers(GROUPS, 1)
    else:
        batons: gl.constexpr = None  # type: ignore[no-redef]
    ring = (keys, key_scales, values, filled, freed, batons)
    fence_async_shared()

    Query, Output = (Q, q_batch, q_head, q_row), (Out, o_batch, o_head, o_row)
    tensors = (Query, log2_scale, KScale, VAffine, KAffine, Output)
    sizes = Sizes(
        heads, kv_heads, query_length, key_length, tiles, items, wide_heads, narrow_groups
    )
    shared = (tensors, buffers, ring, sizes)
    gl.warp_specialize(
        [
            (_attend_rows, (shared, Counts, Lse, Lists, Seen, QueryOrder, 0, HEAD_DIM, CAUSAL)),
            (_attend_rows, (shared, Counts, Lse, Lists, Seen, QueryOrder, 1, HEAD_DIM, CAUSAL)),
            (_attend_rows, (shared, Counts, Lse, Lists, Seen, QueryOrder, 2, HEAD_DIM, CAUSAL)),
            (_load_tiles, ((K, KScale, V), ring, sizes, Counts, Lists, CAUSAL)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )


def attend(
    sm_count: int,
    program: Recorder,
    operands: Operands,
    output: torch.Tensor,
    lse: torch.Tensor | None,
    causal: bool,
    lists: TileLists | None,
) -> None:
    batch, heads, query_length, head_dim = output.shape
    query, key, value = operands.query, operands.key, operands.value
    dim = key.shape[1]
    plan = hopper_schedule.schedule(batch * heads, query_length, sm_count)
    programs = min(plan.items, sm_count)
    if lists is not None:  # their lengths vary, so the GPU deals them out
        programs = len(lists.lists)
        plan = hopper_schedule.Schedule(programs, batch * heads, GROUPS.value)
        if lists.seen.dtype == torch.float32 and value.element_size() == 1:
            lists = lists._replace(seen=hopper_bias.by_tiles(program, lists.seen))
    value_rows = N.value * dim // value.shape[1]
    stages = 3 if dim * value.element_size() == 256 else 4  # what shared memory holds
    program.launch(
        _fwd_kernel,
        (programs,),
        query, operands.log2_scale, descriptor(key, N.value), operands.key_scale,
        descriptor(value, value_rows), operands.value_affine, operands.key_affine,
        operands.key_counts, operands.kv_heads, operands.key_length, operands.tiles,
        output, lse, *(lists or [None] * 3), heads, query_length, *plan,
        *wide_strides(query), *wide_strides(output),
        HEAD_DIM=head_dim, CAUSAL=causal, STAGES=stages, num_warps=4, maxnreg=128,
        enable_fp_fusion=False,  # a tile's best score must round the same way at each use
    )  # fmt: skip
