"""The first pass: K's mean, V's range, the sizes of Q's and K's channels, and the kept keys."""

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.numerics import INTERPRETED, STRIDE_UNIT, bound

CHUNKS = tl.constexpr(2 if INTERPRETED else 16)  # programs that share one head's rows
CHANNELS = tl.constexpr(64)  # of one program
ROWS = tl.constexpr(32)
SAMPLED_QUERIES = tl.constexpr(scheme.SAMPLED_QUERIES)
# Partial sums and extremes, in this order. K's sums are over its sample, and divided by `length`.
K_SUM, V_LOWEST, V_HIGHEST, K_SQUARES, Q_SQUARES, PLANES = map(tl.constexpr, range(6))
KV_SIZES = ["heads", "length", "k_batch", "k_head", "k_row", "v_batch", "v_head", "v_row"]


@triton.jit
def _list_kept_keys(Keep: tl.tensor, Order: tl.tensor, Count: tl.tensor, length: tl.tensor) -> None:
    BLOCK: tl.constexpr = 2048
    count = 0
    for start in range(0, bound(length), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        kept = tl.load(Keep + keys, keys < length, other=0) != 0
        place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(Order + place, keys, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    tl.store(Count, count)


@triton.jit
def _load_block(
    Head: tl.tensor,
    row_stride: tl.tensor,
    Keep: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    is_channel: tl.tensor,
) -> tl.tuple:
    """Rows in float32, and which are kept. Hidden ones are read too, so that no load waits."""
    kept = (rows < length)[:, None]
    block = tl.load(Head + (rows * row_stride * STRIDE_UNIT)[:, None], kept & is_channel, other=0.0)
    if Keep is not None:
        kept = tl.load(Keep + rows[:, None], kept, other=0) != 0
    return block.to(tl.float32), kept


@triton.jit(
    do_not_specialize=[
        *(*KV_SIZES, "keep_batch", "sample_stride"),
        *("group", "query_length", "q_batch", "q_head", "q_row"),
    ]
)
def channel_statistics(
    Keep: tl.tensor,
    keep_batch: tl.int64,
    sample_stride: tl.int32,
    Order: tl.tensor,  # [B, Sk]: the kept keys, first
    Counts: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    heads: tl.int32,
    length: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int64,
    Partials: tl.tensor,  # [B * Hkv, PLANES, CHUNKS, D]
    Q: tl.tensor,
    group: tl.int32,
    query_length: tl.int32,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """With a mask, the first column of programs lists the kept keys, which saves a launch."""
    batch_head = tl.program_id(0) // (D // CHANNELS)
    batch, head = batch_head // heads, batch_head % heads
    chunk = tl.program_id(1)
    if Keep is not None:
        Keep += batch * keep_batch
        if chunk == 0:
            if tl.program_id(0) % (heads * (D // CHANNELS)) == 0:
                _list_kept_keys(Keep, Order + batch.to(tl.int64) * length, Counts + batch, length)
            return
        chunk -= 1
    channels = tl.program_id(0) % (D // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    is_channel = (channels < HEAD_DIM)[None, :]
    K += (batch * k_batch + head * k_head) * STRIDE_UNIT + channels[None, :]
    V += (batch * v_batch + head * v_head) * STRIDE_UNIT + channels[None, :]
    first = chunk * ROWS

    total = tl.zeros([ROWS, CHANNELS], tl.float32)
    lowest = total + float("inf")
    highest = -lowest
    for start in tl.range(bound(first), bound(length), CHUNKS * ROWS, num_stages=4):
        value, kept = _load_block(V, v_row, Keep, start + tl.arange(0, ROWS), length, is_channel)
        total += tl.where(kept, 0.0 * value, 0.0)  # unlike the extremes, a sum keeps NaN
        lowest = tl.where(kept, tl.minimum(lowest, value), lowest)
        highest = tl.where(kept, tl.maximum(highest, value), highest)
    Partials += (batch_head.to(tl.int64) * PLANES * CHUNKS + chunk) * D + channels
    tl.store(Partials + V_LOWEST * CHUNKS * D, tl.min(lowest, 0))
    tl.store(Partials + V_HIGHEST * CHUNKS * D, tl.max(highest, 0))

    share = 1.0 / length.to(tl.float32)  # so that the sum cannot overflow
    samples, squares = tl.cdiv(length, sample_stride), tl.zeros([ROWS, CHANNELS], tl.float32)
    for start in tl.range(bound(first), bound(samples), CHUNKS * ROWS, num_stages=4):
        rows = (start + tl.arange(0, ROWS)) * sample_stride
        key, kept = _load_block(K, k_row, Keep, rows, length, is_channel)
        total += tl.where(kept, key * share, 0.0)
        squares += tl.where(kept, key * share * key, 0.0)
    tl.store(Partials + K_SUM * CHUNKS * D, tl.sum(total, 0))
    tl.store(Partials + K_SQUARES * CHUNKS * D, tl.sum(squares, 0))

    Q += (batch * q_batch + head * group * q_head) * STRIDE_UNIT + channels[None, :]
    squares = tl.zeros([ROWS, CHANNELS], tl.float32)
    for start in tl.static_range(0, SAMPLED_QUERIES, CHUNKS * ROWS):
        places = first + start + tl.arange(0, ROWS)
        rows = places.to(tl.int64) * query_length // SAMPLED_QUERIES
        starts = (places % group * q_head + rows * q_row) * STRIDE_UNIT
        query = tl.load(Q + starts[:, None], is_channel, other=0.0).to(tl.float32)
        squares += query * (1 / SAMPLED_QUERIES) * query
    tl.store(Partials + Q_SQUARES * CHUNKS * D, tl.sum(squares, 0))
