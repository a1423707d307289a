"""The backward's second kernel: dK and dV. Its tiles are transposed, with a row for each key."""

import triton
import triton.language as tl

from attnsel.kernels.backward.tile import (
    RUN,
    TILE,
    accumulate,
    biased,
    products,
    row_offsets,
    settled,
    store_unrotated,
    zero_sum,
)
from attnsel.kernels.numerics import STRIDE_UNIT, bound
from attnsel.kernels.rotation import WIDTH


@triton.jit
def _sum_tiles(
    sums: tl.tuple,
    own: tl.tuple,
    queries: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    TURN: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """A query's steps cannot leave a sum over queries, so they are folded into its weights."""
    key, value, key_scale, value_scale = own
    QRows, QColumns, GRows, GColumns, Vectors = queries
    D: tl.constexpr = key.shape[1]
    dv, dk = sums
    places = tl.arange(0, TURN)[None, :]
    first, last = tl.cast(first, tl.int32) * (TILE // TURN), last * (TILE // TURN)
    for run in tl.range(bound(first), bound(last), RUN, num_stages=1):
        end, of_p, of_ds = tl.minimum(run + RUN, last), biased(dv), biased(dk)
        for turn in tl.range(run, bound(end), num_stages=1 if DIAGONAL else None):
            start = tl.cast(turn, tl.int64) * (TURN * D)
            Vector = Vectors + turn * (3 * TURN) + places
            query_step = tl.load(Vector)
            logits = products(key, QRows + start, TURN)
            # P times the gradient's step.
            weights = tl.exp2(tl.fma(logits, query_step * key_scale, tl.load(Vector + TURN)))
            if DIAGONAL:
                seen = tl.arange(0, TILE)[:, None] <= places + (turn - first) * TURN
                weights = tl.where(seen, weights, 0.0)
            of_p = accumulate(of_p, weights, 1.0, GColumns + start)
            dp, neg_delta = products(value, GRows + start, TURN), tl.load(Vector + 2 * TURN)
            weights *= tl.fma(dp, query_step * value_scale, neg_delta)
            of_ds = accumulate(of_ds, weights, 1.0, QColumns + start)
        dv, dk = settled(of_p), settled(of_ds)
    return dv, dk


@triton.jit(
    do_not_specialize=[
        *("heads", "kv_heads", "query_length", "key_length", "tiles"),
        *("d_batch", "d_head", "d_row"),
    ]
)
def bwd_kernel_dkv(
    QRows: tl.tensor,
    QColumns: tl.tensor,
    GRows: tl.tensor,
    GColumns: tl.tensor,
    Vectors: tl.tensor,
    NonFinite: tl.tensor,
    K: tl.tensor,
    KScale: tl.tensor,
    KAffine: tl.tensor,
    V: tl.tensor,
    VScale: tl.tensor,
    Counts: tl.tensor,
    scale: tl.float32,
    log2_scale: tl.float32,
    heads: tl.int32,
    kv_heads: tl.int32,
    query_length: tl.int32,
    key_length: tl.int32,
    tiles: tl.int32,
    Order: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    d_batch: tl.int64, d_head: tl.int64, d_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    TURN: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums over all the heads of a group, so there are no atomics."""
    key_blocks, blocks = tl.cdiv(key_length, TILE), tl.cdiv(query_length, TILE)
    batch_head, block = tl.program_id(0) // key_blocks, tl.program_id(0) % key_blocks
    batch, head, group = batch_head // kv_heads, batch_head % kv_heads, heads // kv_heads
    count = key_length if Counts is None else tl.load(Counts + batch)
    if block * TILE >= count:
        return
    first = batch_head.to(tl.int64) * tiles
    offsets = (first * N + block * TILE) * D + row_offsets(D)
    scales = first + block // (N // TILE)
    key_scale, value_scale = tl.load(KScale + scales) * log2_scale, tl.load(VScale + scales)
    own = (tl.load(K + offsets), tl.load(V + offsets), key_scale, value_scale)

    sums = (zero_sum(D), zero_sum(D))
    for member in range(bound(group)):
        place = (batch_head.to(tl.int64) * group + member) * blocks
        start = place * (TILE * D)
        vectors = Vectors + place * (3 * TILE)
        queries = (QRows + start, QColumns + start, GRows + start, GColumns + start, vectors)
        if CAUSAL:
            sums = _sum_tiles(sums, own, queries, block, tl.minimum(block + 1, blocks), TURN, True)
        sums = _sum_tiles(sums, own, queries, block + 1 if CAUSAL else 0, blocks, TURN, False)

    rows = block * TILE + tl.arange(0, TILE)
    present = rows < count
    if Order is not None:
        rows = tl.load(Order + batch.to(tl.int64) * key_length + rows, present, other=0)
    starts = (batch * d_batch + head * d_head + rows * d_row) * STRIDE_UNIT
    factor = 1 / WIDTH + tl.load(NonFinite + batch_head)
    Gains = KAffine + batch_head.to(tl.int64) * 2 * D
    store_unrotated(DK + starts, present, sums[1], factor * scale, Gains, -1, HEAD_DIM)
    store_unrotated(DV + starts, present, sums[0], factor, None, 1, HEAD_DIM)
