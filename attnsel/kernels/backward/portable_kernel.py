"""The backward in plain Triton: one pass with four INT8 products, and dS.K in float16.

A block holds one tile of keys and walks over the queries, in turns. It sums dK and dV itself, and
adds each turn's dQ to global memory. Its tiles are transposed, with a row for each key.
"""

import triton
import triton.language as tl

from attnsel.kernels.backward.tile import (
    RUN,
    TILE,
    accumulate,
    biased,
    products,
    settled,
    store_unrotated,
    zero_sum,
)
from attnsel.kernels.forward.tile_lists import HEADER, list_of
from attnsel.kernels.masking import EDGES, log2_bias, own_part, sees
from attnsel.kernels.numerics import STRIDE_UNIT, bound, to_int8
from attnsel.kernels.rotation import WIDTH
from attnsel.kernels.scheme import BACKWARD_TURN, HALF_UNIT

# A turn's vectors, of which `_prepare_queries` has the meanings.
STEP, OFFSET, DP_GAIN, DP_SHIFT, DK_GAIN, VECTORS = map(tl.constexpr, range(6))
TURN, UNIT = tl.constexpr(BACKWARD_TURN), tl.constexpr(HALF_UNIT)
FIXED_POINT = tl.constexpr(2.0**44)  # dQ's sums are below 2**15


@triton.jit
def largest_scale(KScale: tl.tensor, count: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Of a head's tiles. dQ is summed in its units."""
    largest, tiles = tl.zeros([256], tl.float32) + 1e-37, tl.cdiv(count, N)
    for first in range(0, bound(tiles), 256):
        tile = first + tl.arange(0, 256)
        largest = tl.maximum(largest, tl.load(KScale + tile, tile < tiles, other=0.0))
    return tl.max(largest, 0)


@triton.jit
def _add_dq(Sums: tl.tensor, dq: tl.tensor) -> None:
    """In an order that moves nothing between threads. `_finish_dq` sorts it."""
    D: tl.constexpr = dq.shape[1]
    dq = dq.reshape(TURN // 8, 8, 2, D // 16, 4, 2).permute(0, 2, 5, 3, 1, 4).reshape(D * TURN)
    if Sums.dtype.element_ty == tl.int64:  # integers add up alike in any order
        dq = (dq * FIXED_POINT).to(tl.int64)
    # GeForce cards add one number at a time, so neighbours must lie in neighbouring threads.
    tl.atomic_add(Sums + tl.max_contiguous(tl.arange(0, D * TURN), 1), dq, sem="relaxed")


@triton.jit
def _take_turns(
    sums: tl.tuple,
    own: tl.tuple,
    queries: tl.tuple,
    Mask: tl.tensor,
    List: tl.tensor,  # the turns that a mask leaves visible, or None
    first: tl.tensor,
    last: tl.tensor,
    CAUSAL: tl.constexpr,
    DQ_DTYPE: tl.constexpr,
) -> tl.tuple:
    """A query's steps cannot leave a sum over queries, so they are folded into its weights."""
    key, value, wide_key, key_scale, dq_scale, keys, length, count = own
    QRows, QColumns, GRows, GColumns, Vectors, DQSums = queries
    D: tl.constexpr = key.shape[1]
    dv, dk = sums
    places = tl.arange(0, TURN)[None, :]
    if List is not None:
        whole = tl.load(List + 1)
    elif Mask is not None:
        bias = log2_bias(Mask, keys[:, None], count)
    for run in tl.range(bound(first), bound(last), RUN, num_stages=1):
        end, of_p, of_ds = tl.minimum(run + RUN, last), biased(dv), biased(dk)
        for index in range(run, bound(end)):
            turn = index if List is None else tl.load(List + HEADER + index)
            start = tl.cast(turn, tl.int64) * (TURN * D)
            Vector = Vectors + turn * (VECTORS * TURN) + places
            logits, slope = products(key, QRows + start, TURN), tl.load(Vector) * key_scale
            logits = tl.fma(logits, slope, tl.load(Vector + OFFSET * TURN))
            if List is not None:
                if index >= whole:
                    Rows = Mask + tl.minimum(turn * TURN + places, length - 1) * EDGES
                    logits = tl.where(sees(Rows, keys[:, None]), logits, float("-inf"))
            elif Mask is not None:
                logits += bias
            weights = tl.exp2(logits)
            if CAUSAL:
                weights = tl.where(keys[:, None] <= turn * TURN + places, weights, 0.0)
            of_p = accumulate(of_p, weights, GColumns + start)
            gain, shift = tl.load(Vector + DP_GAIN * TURN), tl.load(Vector + DP_SHIFT * TURN)
            ds = weights * tl.fma(products(value, GRows + start, TURN), gain, shift)
            of_ds = accumulate(of_ds, ds * tl.load(Vector + DK_GAIN * TURN), QColumns + start)
            dq = tl.dot(tl.trans(ds.to(tl.float16)), wide_key, out_dtype=DQ_DTYPE)
            _add_dq(DQSums + start, dq.to(tl.float32) * dq_scale)
        dv, dk = settled(of_p), settled(of_ds)
    return dv, dk


@triton.jit(
    do_not_specialize=[
        *("group", "kv_heads", "length", "key_length", "tiles"),
        *("v_batch", "v_head", "v_row", "d_batch", "d_head", "d_row"),
    ]
)
def bwd_kernel(
    QRows: tl.tensor,
    QColumns: tl.tensor,
    GRows: tl.tensor,
    GColumns: tl.tensor,
    Vectors: tl.tensor,
    DQSums: tl.tensor,
    NonFinite: tl.tensor,
    K: tl.tensor,
    WideK: tl.tensor,  # as it is loaded, not converted, it stays out of the registers
    KScale: tl.tensor,
    KAffine: tl.tensor,
    V: tl.tensor,
    VAffine: tl.tensor,
    Counts: tl.tensor,
    Order: tl.tensor,
    Mask: tl.tensor,
    Lists: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    scale: tl.float32,
    log2_scale: tl.float32,
    group: tl.int32,
    kv_heads: tl.int32,
    length: tl.int32,
    key_length: tl.int32,
    tiles: tl.int32,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    d_batch: tl.int64, d_head: tl.int64, d_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    CAUSAL: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums over all the heads of a group."""
    batch_head, first_key = tl.program_id(0) // tiles, tl.program_id(0) % tiles * N
    batch, head, count = batch_head // kv_heads, batch_head % kv_heads, tl.load(Counts + batch_head)
    if first_key >= count:
        return
    places, channels = tl.arange(0, N), tl.arange(0, D)[None, :]
    keys = first_key + places
    rows, present = keys, keys < count
    # A key past the last is the mean key, whose weight is finite, and which adds nothing to dQ.
    offsets = tl.program_id(0).to(tl.int64) * (N * D) + places[:, None] * D + channels
    key = tl.load(K + offsets, present[:, None], other=0)
    wide_key = tl.load(WideK + offsets, present[:, None], other=0.0)
    if Order is not None:
        rows = tl.load(Order + batch.to(tl.int64) * key_length + rows, present, other=0)
    # The forward's integers again, so that dP agrees with the output.
    V += ((batch * v_batch + head * v_head + rows * v_row) * STRIDE_UNIT)[:, None] + channels
    VAffine += batch_head.to(tl.int64) * 2 * D + channels
    value = tl.load(V, present[:, None] & (channels < HEAD_DIM), other=0.0).to(tl.float32)
    value = to_int8((value - tl.load(VAffine + D)) * (1.0 / tl.load(VAffine)))
    key_scale = tl.load(KScale + tl.program_id(0))
    dq_scale = key_scale / largest_scale(KScale + batch_head * tiles, count, N)
    keys = tl.where(present, keys, 2**30)
    own = (key, value, wide_key, key_scale * log2_scale, dq_scale, keys, length, count)

    DQ_DTYPE: tl.constexpr = tl.float16 if FP16_ACCUMULATION else tl.float32
    turns = tl.cdiv(length, TILE) * (TILE // TURN)  # of one head
    first, last = first_key // TURN if CAUSAL else 0, turns
    if Lists is not None:
        Lists = list_of(Lists, batch * tiles + first_key // N, tl.cdiv(length, TURN))
        last = tl.load(Lists + 2)
    if Mask is not None:
        Mask = own_part(Mask, batch, length, key_length)
    sums = (zero_sum(N, D), zero_sum(N, D))
    for member in range(bound(group)):
        turn = (batch_head.to(tl.int64) * group + member) * turns
        start = turn * (TURN * D)
        queries = (
            QRows + start, QColumns + start, GRows + start, GColumns + start,
            Vectors + turn * (VECTORS * TURN), DQSums + start,
        )  # fmt: skip
        sums = _take_turns(sums, own, queries, Mask, Lists, first, last, CAUSAL, DQ_DTYPE)

    starts = (batch * d_batch + head * d_head + rows * d_row) * STRIDE_UNIT
    factor = 1 / WIDTH + tl.load(NonFinite + batch_head)
    Gains = KAffine + batch_head.to(tl.int64) * 2 * D
    store_unrotated(DK + starts, present, sums[1], factor * scale, Gains, -1, HEAD_DIM)
    store_unrotated(DV + starts, present, sums[0], factor, None, 1, HEAD_DIM)
