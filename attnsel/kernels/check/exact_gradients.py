"""Exact gradients in 16 bits, for the rows of a sample and for the heads that are redone.

A sample has few rows, so its programs each take a span of the other side, and leave partial sums.
"""

import triton
import triton.language as tl

from attnsel.kernels.check.exact import (
    LOG2_E,
    finish,
    gain_of,
    load_tile,
    scores_of,
    slope_of,
    softmax_step,
)
from attnsel.kernels.check.views import head_of, kept_keys, load_rows, store_rows, unpacked
from attnsel.kernels.numerics import bound

ROWS = tl.constexpr(64)
TOTAL, RESIDUAL, TOP, MASSES = map(tl.constexpr, range(4))


@triton.jit
def row_statistics(
    Statistics: tl.tensor,  # [B * H, 2, Sq]: each row's log-sum-exp and delta
    Lse: tl.tensor,
    Out: tl.tuple,
    Gradient: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    heads, _, length, _ = unpacked(sizes)
    batch_head, block = (
        tl.program_id(0) // tl.cdiv(length, ROWS),
        tl.program_id(0) % tl.cdiv(length, ROWS),
    )
    batch, head, rows = batch_head // heads, batch_head % heads, block * ROWS + tl.arange(0, ROWS)
    out = load_rows(head_of(Out, batch, head), rows, rows < length, HEAD_DIM, D)
    gradient = load_rows(head_of(Gradient, batch, head), rows, rows < length, HEAD_DIM, D)
    start = batch_head.to(tl.int64) * length
    tl.store(
        Statistics + 2 * start + rows, tl.load(Lse + start + rows, rows < length), rows < length
    )
    delta = tl.sum(out.to(tl.float32) * gradient.to(tl.float32), 1)
    tl.store(Statistics + 2 * start + length + rows, delta, rows < length)


@triton.jit
def _own_rows(Rows: tl.tensor, count: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """A program's head, its places among the head's `count`, and the rows that lie there."""
    blocks = tl.cdiv(count, M)
    batch_head, places = tl.program_id(0) // blocks, tl.program_id(0) % blocks * M + tl.arange(0, M)
    rows = tl.minimum(places, count - 1)
    if Rows is not None:
        rows = tl.load(Rows + batch_head.to(tl.int64) * count + rows)
    return batch_head, places, rows


@triton.jit
def _own_span(length: tl.tensor, N: tl.constexpr) -> tl.tuple:
    span = tl.cdiv(tl.cdiv(length, N), tl.num_programs(1)) * N
    return tl.program_id(1) * span, tl.minimum(tl.program_id(1) * span + span, length)


@triton.jit
def _store_parts(Parts: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    M: tl.constexpr = first.shape[0]
    D: tl.constexpr = first.shape[1]
    Parts += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (2 * M * D)
    offsets = tl.arange(0, M)[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(Parts + offsets, first)
    tl.store(Parts + M * D + offsets, second)


@triton.jit(do_not_specialize=["count"])
def query_gradients(
    Parts: tl.tensor,  # [blocks, spans, 2, M, D]: dS.K and P.K
    Masses: tl.tensor,  # [blocks, spans, MASSES, M]
    Rows: tl.tensor,  # the sample. Without one, the heads of `Verdicts` are redone.
    Verdicts: tl.tensor,
    count: tl.int32,
    Statistics: tl.tensor,
    Gradient: tl.tuple,
    DQ: tl.tuple,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Keep: tl.tuple, Mask: tl.tuple,
    sizes: tl.tuple, scale: tl.float32,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """In one pass, with the forward's delta as an estimate whose residual is taken out after."""
    heads, kv_heads, length, key_length = unpacked(sizes)
    batch_head, places, rows = _own_rows(Rows, count, M)
    if Rows is None:  # noqa: SIM102
        if tl.load(Verdicts + batch_head // (heads // kv_heads) * 2 + 1) == 0:
            return
    batch, head, every = batch_head // heads, batch_head % heads, tl.full([M], 1, tl.int1)
    kv_head = head // (heads // kv_heads)
    query = load_rows(head_of(Q, batch, head), rows, every, HEAD_DIM, D)
    gradient = load_rows(head_of(Gradient, batch, head), rows, every, HEAD_DIM, D)
    Statistics += batch_head.to(tl.int64) * 2 * length + rows
    delta, slope = tl.load(Statistics + length), slope_of(Mask, scale)
    keys = (head_of(K, batch, kv_head), head_of(V, batch, kv_head), key_length, scale)
    Kept = None if Keep is None else head_of(Keep, batch, head, 1)
    Masked = None if Mask is None else head_of(Mask, batch, head, 1)

    dq, mean_key = tl.zeros([M, D], tl.float32), tl.zeros([M, D], tl.float32)
    total, residual = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    top = total - float("inf")
    first, last = _own_span(key_length, N)
    if CAUSAL:
        last = tl.minimum(tl.max(rows, 0) + 1, last)
    for start in range(bound(first), bound(last), N):
        key, value, scores = load_tile(
            query, rows, keys, Kept, Masked, start, True, CAUSAL, N, HEAD_DIM
        )
        weights, rescale, top = softmax_step(scores, top, slope)
        ds = (weights * (tl.dot(gradient, tl.trans(value)) - delta[:, None])).to(key.dtype)
        total = total * rescale + tl.sum(weights, 1)
        residual = residual * rescale + tl.sum(ds.to(tl.float32), 1)
        dq = tl.dot(ds, key, dq * rescale[:, None])
        mean_key = tl.dot(weights.to(key.dtype), key, mean_key * rescale[:, None])
    if Rows is None:
        residual /= tl.where(total == 0, 1.0, total)
        dq, lse = finish((dq - residual[:, None] * mean_key) * scale, total, top, slope)
        store_rows(head_of(DQ, batch, head), places, places < count, dq, HEAD_DIM)
        tl.store(Statistics, lse, places < count)
        tl.store(Statistics + length, delta + residual, places < count)
    else:
        _store_parts(Parts, dq, mean_key)
        Masses += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (MASSES * M)
        tl.store(Masses + TOTAL * M + tl.arange(0, M), total)
        tl.store(Masses + RESIDUAL * M + tl.arange(0, M), residual)
        tl.store(Masses + TOP * M + tl.arange(0, M), top)


@triton.jit(do_not_specialize=["count"])
def key_gradients(
    Parts: tl.tensor,  # as above: dK and dV
    Rows: tl.tensor,
    Verdicts: tl.tensor,
    count: tl.int32,
    Statistics: tl.tensor,
    Gradient: tl.tuple,
    DK: tl.tuple,
    DV: tl.tuple,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Keep: tl.tuple, Mask: tl.tuple,
    sizes: tl.tuple, scale: tl.float32,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Its tiles have a row for each key. It sums over all the heads of a group."""
    heads, kv_heads, length, _ = unpacked(sizes)
    batch_head, places, keys = _own_rows(Rows, count, M)
    if Rows is None:  # noqa: SIM102
        if tl.load(Verdicts + batch_head * 2 + 1) == 0:
            return
    batch, head, group = batch_head // kv_heads, batch_head % kv_heads, heads // kv_heads
    Kept = None if Keep is None else head_of(Keep, batch, head, 1)
    Masked = None if Mask is None else head_of(Mask, batch, head, 1)
    kept = kept_keys(Kept, keys, places < count)
    key = load_rows(head_of(K, batch, head), keys, kept, HEAD_DIM, D)
    value = load_rows(head_of(V, batch, head), keys, kept, HEAD_DIM, D)

    dk, dv = tl.zeros([M, D], tl.float32), tl.zeros([M, D], tl.float32)
    first, last = _own_span(length, N)
    if CAUSAL:
        first = tl.maximum(tl.min(keys, 0) // N * N, first)
    for member in range(bound(group)):
        Queries = head_of(Q, batch, head * group + member)
        Gradients = head_of(Gradient, batch, head * group + member)
        Own = Statistics + (batch_head.to(tl.int64) * group + member) * 2 * length
        for start in range(bound(first), bound(last), N):
            rows = start + tl.arange(0, N)
            query = load_rows(Queries, rows, rows < length, HEAD_DIM, D)
            gradient = load_rows(Gradients, rows, rows < length, HEAD_DIM, D)
            lse = tl.load(Own + rows, rows < length, other=0.0)[None, :]
            delta = tl.load(Own + length + rows, rows < length, other=0.0)[None, :]
            seen = kept[:, None] & (rows < length)[None, :]
            own_rows = tl.minimum(rows, length - 1)[None, :]
            scores = tl.dot(key, tl.trans(query))
            scores = scores_of(scores, seen, Masked, own_rows, keys[:, None], scale, CAUSAL)
            logits = scores * gain_of(Mask, scale) - tl.where(lse == float("-inf"), 0.0, lse)
            weights = tl.exp2(logits * LOG2_E)
            dv = tl.dot(weights.to(key.dtype), gradient, dv)
            ds = weights * (tl.dot(value, tl.trans(gradient)) - delta)
            dk = tl.dot(ds.to(key.dtype), query, dk)
    if Rows is None:
        store_rows(head_of(DK, batch, head), keys, kept, dk * scale, HEAD_DIM)
        store_rows(head_of(DV, batch, head), keys, kept, dv, HEAD_DIM)
    else:
        _store_parts(Parts, dk * scale, dv)
