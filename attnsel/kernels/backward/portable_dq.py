"""The backward's first kernel: dQ, and for the second kernel each query's operands and delta.

dS = P (dP - delta) is a small difference, so delta must be the mean of this very dP under this
very P. The output gives only an estimate of it. The kernel sums what that estimate leaves in each
row, and takes that residual times P.K out of dQ.
"""

import triton
import triton.language as tl

from attnsel.kernels.backward.tile import (
    RUN,
    TILE,
    accumulate,
    biased,
    products,
    quantised_rows,
    settled,
    store_operand,
    store_unrotated,
    zero_sum,
)
from attnsel.kernels.balance import balanced
from attnsel.kernels.numerics import STRIDE_UNIT, bound


@triton.jit
def _sum_tiles(
    state: tl.tuple,
    own: tl.tuple,
    keys: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    visible: tl.tensor,  # how many keys each row sees
    MASKED: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """dP and delta count in units of the row's gradient step."""
    mean_key, dq, residual = state
    query, gradient, query_scale, lse, delta = own
    K, KColumns, KScale, V, VScale = keys
    D: tl.constexpr = query.shape[1]
    for run in tl.range(bound(first), bound(last), RUN, num_stages=1):
        end, of_p, of_ds = tl.minimum(run + RUN, last), biased(mean_key), biased(dq)
        for tile in tl.range(run, bound(end), num_stages=1 if MASKED else None):
            start = tl.cast(tile, tl.int64) * (TILE * D)
            key_scale, value_scale = (
                tl.load(KScale + tile // (N // TILE)),
                tl.load(VScale + tile // (N // TILE)),
            )
            slope = (query_scale * key_scale)[:, None]
            weights = tl.exp2(tl.fma(products(query, K + start, TILE), slope, -lse[:, None]))
            if MASKED:
                seen = (tl.arange(0, TILE) + tile * TILE)[None, :] < visible[:, None]
                weights = tl.where(seen, weights, 0.0)
            ds = weights * tl.fma(products(gradient, V + start, TILE), value_scale, -delta[:, None])
            residual += tl.sum(ds, 1)
            of_p = accumulate(of_p, weights, key_scale, KColumns + start)
            of_ds = accumulate(of_ds, ds, key_scale, KColumns + start)
        mean_key, dq = settled(of_p), settled(of_ds)
    return mean_key, dq, residual


@triton.jit(
    do_not_specialize=[
        *("heads", "kv_heads", "query_length", "key_length", "tiles"),
        *("q_batch", "q_head", "q_row", "o_batch", "o_head", "o_row"),
        *("g_batch", "g_head", "g_row", "d_batch", "d_head", "d_row"),
    ]
)
def bwd_kernel_dq(
    QRows: tl.tensor,  # int8 [B * H * blocks, TILE, D], written here like the next five
    QColumns: tl.tensor,
    GRows: tl.tensor,
    GColumns: tl.tensor,
    Vectors: tl.tensor,  # [B * H * turns, 3, TURN]
    NonFinite: tl.tensor,  # [B * Hkv]: zero, or NaN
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
    KColumns: tl.tensor,
    VAffine: tl.tensor,  # V's, as a key
    Lse: tl.tensor,
    Q: tl.tensor,
    Out: tl.tensor,
    Gradient: tl.tensor,
    DQ: tl.tensor,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    o_batch: tl.int64, o_head: tl.int64, o_row: tl.int64,
    g_batch: tl.int64, g_head: tl.int64, g_row: tl.int64,
    d_batch: tl.int64, d_head: tl.int64, d_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,  # keys that share a scale
    TURN: tl.constexpr,  # queries that the second kernel takes at a time
    CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(query_length, TILE)
    batch_head = tl.program_id(0) // blocks
    block = blocks - 1 - tl.program_id(0) % blocks  # longest causal rows first
    batch, head = batch_head // heads, batch_head % heads
    kv_batch_head = (batch * kv_heads + head // (heads // kv_heads)).to(tl.int64)
    rows, channels = block * TILE + tl.arange(0, TILE), tl.arange(0, D)[None, :]
    present = rows < query_length
    is_there = present[:, None] & (channels < HEAD_DIM)

    Q += ((batch * q_batch + head * q_head + rows * q_row) * STRIDE_UNIT)[:, None]
    Out += ((batch * o_batch + head * o_head + rows * o_row) * STRIDE_UNIT)[:, None]
    Gradient += ((batch * g_batch + head * g_head + rows * g_row) * STRIDE_UNIT)[:, None]
    mean = tl.load(VAffine + (2 * kv_batch_head + 1) * D + channels)
    gradient = tl.load(Gradient + channels, is_there, other=0.0)
    centred = tl.load(Out + channels, is_there, other=0.0).to(tl.float32) - mean
    delta = tl.sum(gradient.to(tl.float32) * centred, 1)
    gradient, gradient_step = quantised_rows(gradient)
    Gains = KAffine + kv_batch_head * 2 * D
    query, query_step = quantised_rows(balanced(tl.load(Q + channels, is_there, other=0.0), Gains))
    delta /= gradient_step
    place = batch_head.to(tl.int64) * blocks + block
    store_operand(QRows + place * (TILE * D), QColumns + place * (TILE * D), query, TURN)
    store_operand(GRows + place * (TILE * D), GColumns + place * (TILE * D), gradient, TURN)
    lse = tl.load(Lse + batch_head.to(tl.int64) * query_length + rows, present, other=float("inf"))

    count = key_length if Counts is None else tl.load(Counts + batch)
    if CAUSAL:
        visible = tl.minimum(rows + 1, count)
        whole = tl.minimum(block, count // TILE)
        needed = tl.minimum(block + 1, tl.cdiv(count, TILE))
    else:
        visible = tl.full([TILE], 0, tl.int32) + count
        whole, needed = count // TILE, tl.cdiv(count, TILE)
    first = kv_batch_head * tiles
    start = first * (N * D)
    keys = (K + start, KColumns + start, KScale + first, V + start, VScale + first)
    own = (query, gradient, query_step * log2_scale, lse, delta)
    state = (zero_sum(D), zero_sum(D), tl.zeros([TILE], tl.float32))
    state = _sum_tiles(state, own, keys, 0, whole, visible, False, N)
    mean_key, dq, residual = _sum_tiles(state, own, keys, whole, needed, visible, True, N)

    index = tl.arange(0, TILE)
    Vectors += place * (3 * TILE) + index // TURN * (3 * TURN) + index % TURN
    tl.store(Vectors, query_step)
    tl.store(Vectors + TURN, tl.log2(gradient_step) - lse)
    tl.store(Vectors + 2 * TURN, -(delta + residual) * query_step)
    # INT8 has no NaN, so it reaches the gradients from here.
    non_finite = 0.0 * (delta + residual + query_step)
    tl.store(NonFinite + kv_batch_head + 0 * rows, non_finite, non_finite != 0)
    matched = ()
    for part in tl.static_range(len(dq)):
        matched += (dq[part] - residual[:, None] * mean_key[part],)  # type: ignore[assignment]
    DQ += (batch * d_batch + head * d_head + rows * d_row) * STRIDE_UNIT
    factor = (gradient_step * scale + non_finite)[:, None]
    store_unrotated(DQ, present, matched, factor, Gains, 1, HEAD_DIM)
