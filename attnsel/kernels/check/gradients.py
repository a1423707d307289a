"""Checking lossy gradients on a sample of queries and keys, and redoing the heads over budget.

The same two kernels do both. A sampled query's dq is exact. A sampled key's dk and dv need every
row's log-sum-exp and delta, and take the forward's, so their error is overestimated a little.
"""

from typing import Any, cast

import torch
import triton
import triton.language as tl

from attnsel.kernels.check import scheme
from attnsel.kernels.check.exact import LOG2_E, Tiling, finish, load_tile, scores_of, softmax_step
from attnsel.kernels.check.sample import REACHES, SAMPLE_PLANES, SIZES, TOTALS, draw, estimate
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.check.views import (
    Problem,
    head_of,
    kept_keys,
    load_rows,
    squared_norms,
    store_rows,
    unpacked,
    view,
)
from attnsel.kernels.forward.variants import GpuInfo
from attnsel.kernels.numerics import INTERPRETED, bound
from attnsel.kernels.program import Recorder

_ROWS = tl.constexpr(64)


@triton.jit
def _row_statistics(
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
        tl.program_id(0) // tl.cdiv(length, _ROWS),
        tl.program_id(0) % tl.cdiv(length, _ROWS),
    )
    batch, head, rows = batch_head // heads, batch_head % heads, block * _ROWS + tl.arange(0, _ROWS)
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


@triton.jit(do_not_specialize=["count"])
def _query_gradients(
    Errors: tl.tensor,  # [B * H, samples] with `Rows`. Without, the heads of `Verdicts` are redone.
    Rows: tl.tensor,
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
    delta, slope = tl.load(Statistics + length), scale * LOG2_E
    keys = (head_of(K, batch, kv_head), head_of(V, batch, kv_head), key_length, scale)
    Kept = None if Keep is None else head_of(Keep, batch, head, 1)

    dq, mean_key = tl.zeros([M, D], tl.float32), tl.zeros([M, D], tl.float32)
    total, residual = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    top = total - float("inf")
    last = tl.minimum(tl.max(rows, 0) + 1, key_length) if CAUSAL else key_length
    for start in range(0, bound(last), N):
        key, value, scores = load_tile(
            query, rows, keys, Kept, Mask, start, True, CAUSAL, N, HEAD_DIM
        )
        weights, rescale, top = softmax_step(scores, top, slope)
        ds = (weights * (tl.dot(gradient, tl.trans(value)) - delta[:, None])).to(key.dtype)
        total = total * rescale + tl.sum(weights, 1)
        residual = residual * rescale + tl.sum(ds.to(tl.float32), 1)
        dq = tl.dot(ds, key, dq * rescale[:, None])
        mean_key = tl.dot(weights.to(key.dtype), key, mean_key * rescale[:, None])
    residual /= tl.where(total == 0, 1.0, total)
    dq, lse = finish((dq - residual[:, None] * mean_key) * scale, total, top, slope)
    if Rows is None:
        store_rows(head_of(DQ, batch, head), places, places < count, dq, HEAD_DIM)
        tl.store(Statistics, lse, places < count)
        tl.store(Statistics + length, delta + residual, places < count)
    else:
        lossy = load_rows(head_of(DQ, batch, head), rows, every, HEAD_DIM, D)
        tl.store(Errors + batch_head.to(tl.int64) * count + places, squared_norms(lossy - dq))


@triton.jit(do_not_specialize=["count"])
def _key_gradients(
    Errors: tl.tensor,  # [B * Hkv, 2, samples], or None as above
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
    kept = kept_keys(Kept, keys, places < count)
    key = load_rows(head_of(K, batch, head), keys, kept, HEAD_DIM, D)
    value = load_rows(head_of(V, batch, head), keys, kept, HEAD_DIM, D)

    dk, dv = tl.zeros([M, D], tl.float32), tl.zeros([M, D], tl.float32)
    first = tl.min(keys, 0) // N * N if CAUSAL else 0
    for member in range(bound(group)):
        Queries = head_of(Q, batch, head * group + member)
        Gradients = head_of(Gradient, batch, head * group + member)
        Own = Statistics + (batch_head.to(tl.int64) * group + member) * 2 * length
        for start in range(bound(first), bound(length), N):
            rows = start + tl.arange(0, N)
            query = load_rows(Queries, rows, rows < length, HEAD_DIM, D)
            gradient = load_rows(Gradients, rows, rows < length, HEAD_DIM, D)
            lse = tl.load(Own + rows, rows < length, other=0.0)[None, :]
            delta = tl.load(Own + length + rows, rows < length, other=0.0)[None, :]
            seen = kept[:, None] & (rows < length)[None, :]
            logits = tl.dot(key, tl.trans(query)) * scale - lse
            logits = scores_of(logits, seen, Mask, rows[None, :], keys[:, None], scale, CAUSAL)
            weights = tl.exp2(logits * LOG2_E)
            dv = tl.dot(weights.to(key.dtype), gradient, dv)
            ds = weights * (tl.dot(value, tl.trans(gradient)) - delta)
            dk = tl.dot(ds.to(key.dtype), query, dk)
    DKs, DVs, dk = head_of(DK, batch, head), head_of(DV, batch, head), dk * scale
    if Rows is None:
        store_rows(DKs, keys, kept, dk, HEAD_DIM)
        store_rows(DVs, keys, kept, dv, HEAD_DIM)
    else:
        Errors += batch_head.to(tl.int64) * 2 * count + places
        tl.store(Errors, squared_norms(load_rows(DKs, keys, kept, HEAD_DIM, D) - dk))
        tl.store(Errors + count, squared_norms(load_rows(DVs, keys, kept, HEAD_DIM, D) - dv))


@triton.jit
def _is_within(
    Errors: tl.tensor, Spreads: tl.tensor, total: tl.tensor, limit: tl.tensor, SAMPLES: tl.constexpr
) -> tl.tensor:
    draws = tl.arange(0, SAMPLES)
    return estimate(tl.load(Errors + draws) * tl.load(Spreads + draws), total)[1] <= limit * limit


@triton.jit(do_not_specialize=["group"])
def _judge(
    Verdicts: tl.tensor,  # of the K/V heads
    QErrors: tl.tensor, QFacts: tl.tensor, QTotals: tl.tensor,
    KErrors: tl.tensor, KFacts: tl.tensor, KTotals: tl.tensor,
    limit: tl.float32,
    group: tl.int32,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    KErrors, KFacts = KErrors + head * 2 * KEYS, KFacts + head * SAMPLE_PLANES * KEYS
    KTotals += head * TOTALS
    is_within = _is_within(KErrors, KFacts, tl.load(KTotals + SIZES), limit, KEYS)
    is_within &= _is_within(KErrors + KEYS, KFacts, tl.load(KTotals + REACHES), limit, KEYS)
    for member in range(bound(group)):
        own = head * group + member
        Facts, total = QFacts + own * SAMPLE_PLANES * QUERIES, tl.load(QTotals + own * TOTALS)
        is_within &= _is_within(QErrors + own * QUERIES, Facts, total, limit, QUERIES)
    tl.store(Verdicts + 2 * head, 0.0)
    tl.store(Verdicts + 2 * head + 1, tl.where(~is_within & (limit < float("inf")), group, 0))


def _tilings(has_wgmma: bool) -> tuple[Tiling, Tiling]:
    """For a sample, whose narrow blocks make enough programs; and for whole heads."""
    if INTERPRETED:
        return Tiling(128, 128, 4, 1), Tiling(128, 128, 4, 1)
    if has_wgmma:
        return Tiling(16, 128, 4, 3), Tiling(128, 64, 8, 3)
    return Tiling(16, 64, 4, 3), Tiling(64, 32, 8, 2)


def mend(
    gpu: GpuInfo, rules: Rules, program: Recorder, *tensors: torch.Tensor | None
) -> list[torch.Tensor]:
    """The launcher, of q, k, v, a key mask, out, lse, out's gradient, dq, dk and dv.

    It mends the last three in place, and gives the verdicts.
    """
    query, key, value, keep, out, lse, gradient, dq, dk, dv = cast(Any, tensors)
    problem, (batch, heads, length, _) = Problem(query, key, value, keep, rules), query.shape
    arguments, kv_heads = problem.arguments, key.shape[1]
    statistics = program.empty(torch.float32, batch * heads, 2, length)
    program.launch(
        _row_statistics, (batch * heads * -(-length // _ROWS.value),),
        statistics, lse, view(out), view(gradient), arguments["sizes"], **problem.dims,
    )  # fmt: skip

    def launch(kernel: Any, shape: Tiling, own: tuple[Any, ...], *results: torch.Tensor) -> None:
        grid = (batch * results[0].shape[1] * -(-own[-1] // shape.rows),)
        others = (statistics, view(gradient), *map(view, results))
        program.launch(kernel, grid, *own, *others, **arguments, **shape.options)

    narrow, wide = _tilings(gpu.has_wgmma)
    queries, keys = draw(program, problem, dq, query), draw(program, problem, dk, dv)
    counts = queries.rows.shape[1], keys.rows.shape[1]
    of_queries = program.empty(torch.float32, batch * heads, counts[0])
    of_keys = program.empty(torch.float32, batch * kv_heads, 2, counts[1])
    launch(_query_gradients, narrow, (of_queries, queries.rows, None, counts[0]), dq)
    launch(_key_gradients, narrow, (of_keys, keys.rows, None, counts[1]), dk, dv)
    verdicts = program.empty(torch.float32, batch * kv_heads, 2)
    program.launch(
        _judge, (batch * kv_heads,),
        verdicts, of_queries, *queries[1:], of_keys, *keys[1:],
        scheme.GRADIENT_BUDGETS * rules.max_error, heads // kv_heads, *counts,
    )  # fmt: skip
    launch(_query_gradients, wide, (None, None, verdicts, length), dq)
    launch(_key_gradients, wide, (None, None, verdicts, key.shape[2]), dk, dv)
    return [verdicts]
