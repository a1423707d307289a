"""Checking lossy gradients on a sample of queries and keys, and redoing the heads over budget.

A sampled query's dq is exact. A sampled key's dk and dv need every row's log-sum-exp and delta,
and take the forward's. What is wrong with those shows in dq.
"""

import functools
from typing import Any, cast

import torch
import triton
import triton.language as tl

from attnsel.kernels.check import scheme
from attnsel.kernels.check.exact import COMPARED, Tiling, merging, slope_of
from attnsel.kernels.check.exact_gradients import (
    MASSES,
    RESIDUAL,
    ROWS,
    TOP,
    TOTAL,
    key_gradients,
    query_gradients,
    row_statistics,
)
from attnsel.kernels.check.sample import (
    REACHES,
    SAMPLE_PLANES,
    SIZES,
    TOTALS,
    Sample,
    draw,
    estimate,
)
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.check.views import (
    Problem,
    head_of,
    load_rows,
    squared_norms,
    unpacked,
    view,
)
from attnsel.kernels.forward.variants import GpuInfo
from attnsel.kernels.numerics import INTERPRETED, bound
from attnsel.kernels.program import Recorder


@triton.jit
def _own_draws(Rows: tl.tensor, spans: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """A program's places in its head's sample, their rows, and the first of their parts."""
    samples, head = tl.num_programs(1) * COMPARED, tl.program_id(0).to(tl.int64)
    draws = tl.program_id(1) * COMPARED + tl.arange(0, COMPARED)
    return draws, tl.load(Rows + head * samples + draws), (head * samples + draws) // M * spans


@triton.jit(do_not_specialize=["spans"])
def _compare_queries(
    Errors: tl.tensor,  # [B * H, samples], squared
    Parts: tl.tensor,
    Masses: tl.tensor,
    Rows: tl.tensor,
    spans: tl.int32,
    DQ: tl.tuple,
    Mask: tl.tuple,
    sizes: tl.tuple,
    scale: tl.float32,
    HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr,
) -> None:  # fmt: skip
    heads, slope = unpacked(sizes)[0], slope_of(Mask, scale)
    draws, rows, first = _own_draws(Rows, spans, M)
    Parts += ((first * 2 * M + draws % M) * D)[:, None] + tl.arange(0, D)[None, :]
    Masses += first * (MASSES * M) + draws % M
    dq, mean_key = tl.zeros([COMPARED, D], tl.float32), tl.zeros([COMPARED, D], tl.float32)
    total, residual = tl.zeros([COMPARED], tl.float32), tl.zeros([COMPARED], tl.float32)
    top = total - float("inf")
    for span in tl.range(bound(spans), num_stages=4):
        Part, Mass = Parts + span * (2 * M * D), Masses + span * (MASSES * M)
        old, new, top = merging(top, tl.load(Mass + TOP * M), slope)
        dq = dq * old[:, None] + tl.load(Part) * new[:, None]
        mean_key = mean_key * old[:, None] + tl.load(Part + M * D) * new[:, None]
        total = total * old + tl.load(Mass + TOTAL * M) * new
        residual = residual * old + tl.load(Mass + RESIDUAL * M) * new
    total = tl.where(total == 0, 1.0, total)
    right = (dq - (residual / total)[:, None] * mean_key) * (scale / total)[:, None]
    Head = head_of(DQ, tl.program_id(0) // heads, tl.program_id(0) % heads)
    errors = squared_norms(load_rows(Head, rows, rows >= 0, HEAD_DIM, D) - right)
    tl.store(Errors + tl.program_id(0) * tl.num_programs(1) * COMPARED + draws, errors)


@triton.jit(do_not_specialize=["spans"])
def _compare_keys(
    Errors: tl.tensor,  # [B * Hkv, 2, samples]
    Parts: tl.tensor,
    Rows: tl.tensor,
    spans: tl.int32,
    DK: tl.tuple,
    DV: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr,
) -> None:  # fmt: skip
    heads, samples = unpacked(sizes)[1], tl.num_programs(1) * COMPARED
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    draws, rows, first = _own_draws(Rows, spans, M)
    Parts += ((first * 2 * M + draws % M) * D)[:, None] + tl.arange(0, D)[None, :]
    dk = load_rows(head_of(DK, batch, head), rows, rows >= 0, HEAD_DIM, D).to(tl.float32)
    dv = load_rows(head_of(DV, batch, head), rows, rows >= 0, HEAD_DIM, D).to(tl.float32)
    for span in tl.range(bound(spans), num_stages=4):
        dk -= tl.load(Parts + span * (2 * M * D))
        dv -= tl.load(Parts + span * (2 * M * D) + M * D)
    Errors += tl.program_id(0) * 2 * samples + draws
    tl.store(Errors, squared_norms(dk))
    tl.store(Errors + samples, squared_norms(dv))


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


def _tiling(has_wgmma: bool) -> Tiling:
    if INTERPRETED:
        return Tiling(128, 128, 4, 1)
    return Tiling(128, 64, 8, 3) if has_wgmma else Tiling(64, 32, 8, 2)


def mend(
    gpu: GpuInfo, rules: Rules, program: Recorder, *tensors: torch.Tensor | None
) -> list[torch.Tensor]:
    """The launcher, of q, k, v, the mask, out, lse, out's gradient, dq, dk and dv.

    It mends the last three in place, and gives the verdicts.
    """
    query, key, value, keep, out, lse, gradient, dq, dk, dv = cast(Any, tensors)
    problem, (batch, heads, length, _) = Problem(query, key, value, keep, rules), query.shape
    arguments, kv_heads = problem.arguments, key.shape[1]
    statistics = program.empty(torch.float32, batch * heads, 2, length)
    program.launch(
        row_statistics, (batch * heads * -(-length // ROWS.value),),
        statistics, lse, view(out), view(gradient), arguments["sizes"], **problem.dims,
    )  # fmt: skip
    shape, dim = _tiling(gpu.has_wgmma), problem.dims["D"]
    of_dq, of_dkv = ((statistics, view(gradient), *map(view, x)) for x in ([dq], [dk, dv]))
    exactly: Any = functools.partial(program.launch, **arguments, **shape.options)
    compare: Any = functools.partial(
        program.launch, sizes=arguments["sizes"], **problem.dims, M=shape.rows
    )

    def grid_for(sample: Sample, others: int) -> tuple[int, int]:
        blocks = sample.rows.numel() // shape.rows
        return blocks, max(1, min(gpu.sm_count // blocks, others // (2 * shape.keys)))

    queries, keys = draw(program, problem, dq, query), draw(program, problem, dk, dv)
    counts, grid = (queries.rows.shape[1], keys.rows.shape[1]), grid_for(queries, key.shape[2])
    parts = program.empty(torch.float32, *grid, 2, shape.rows, dim)
    masses = program.empty(torch.float32, *grid, MASSES.value, shape.rows)
    of_queries = program.empty(torch.float32, batch * heads, counts[0])
    exactly(query_gradients, grid, parts, masses, queries.rows, None, counts[0], *of_dq)
    compare(
        _compare_queries, (batch * heads, counts[0] // COMPARED.value),
        of_queries, parts, masses, queries.rows, grid[1], view(dq), arguments["Mask"],
        scale=rules.scale,
    )  # fmt: skip
    grid = grid_for(keys, length)
    parts = program.empty(torch.float32, *grid, 2, shape.rows, dim)
    of_keys = program.empty(torch.float32, batch * kv_heads, 2, counts[1])
    exactly(key_gradients, grid, parts, keys.rows, None, counts[1], *of_dkv)
    compare(
        _compare_keys, (batch * kv_heads, counts[1] // COMPARED.value),
        of_keys, parts, keys.rows, grid[1], view(dk), view(dv),
    )  # fmt: skip

    verdicts = program.empty(torch.float32, batch * kv_heads, 2)
    program.launch(
        _judge, (batch * kv_heads,),
        verdicts, of_queries, *queries[1:], of_keys, *keys[1:],
        scheme.GRADIENT_BUDGETS * rules.max_error, heads // kv_heads, *counts,
    )  # fmt: skip
    blocks = batch * heads * -(-length // shape.rows)
    exactly(query_gradients, (blocks,), None, None, None, verdicts, length, *of_dq)
    blocks = batch * kv_heads * -(-key.shape[2] // shape.rows)
    exactly(key_gradients, (blocks,), None, None, verdicts, key.shape[2], *of_dkv)
    return [verdicts]
