"""Exact attention for sample rows, and the error that each density would give."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.numerics import bound
from attnsel.kernels.program import Recorder
from attnsel.kernels.sparse import scheme
from attnsel.kernels.sparse.order import Sorted
from attnsel.kernels.sparse.scheme import Shape
from attnsel.kernels.sparse.tiles import DENSITIES, Ranking
from attnsel.kernels.sparse.tokens import kept_count, load_rows, load_sorted, operand, strided

SAMPLE_ROWS = tl.constexpr(scheme.SAMPLE_ROWS)
_STEP = tl.constexpr(64)  # parts at a time
_SPANS = 16  # programs that share a head's keys


@triton.jit
def _place(sample: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Evenly spaced in the sorted order, so that every kind of query has its share."""
    return (4 * sample + 1).to(tl.int64) * length // (4 * SAMPLE_ROWS)


@triton.jit(do_not_specialize=["query_length", "key_length", "first_sample", "parts", "span"])
def _attend_in_parts(
    Outputs: tl.tensor,  # [B * H, rows, parts, D]: a row's attention over one tile of keys
    Masses: tl.tensor,  # [B * H, rows, parts]: its log-sum-exp there, in log2 units
    Summaries: tl.tensor,  # the same for the tile's summary
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    QueryOrder: tl.tensor,
    KeyOrder: tl.tensor,
    Counts: tl.tensor,
    log2_scale: tl.float32,
    query_length: tl.int32,
    key_length: tl.int32,
    first_sample: tl.int32,
    parts: tl.int32,
    span: tl.int32,  # tiles for each program
    ROWS: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    batch_head, rows = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    QueryOrder += batch_head * query_length
    KeyOrder += batch_head * key_length
    places = _place(first_sample + rows, query_length)
    query = load_sorted(Q, QueryOrder, batch_head, places, query_length, HEAD_DIM, D)
    dtype: tl.constexpr = query.dtype
    count, first = kept_count(K, Counts, batch_head, key_length), tl.program_id(1) * span
    starts = (batch_head * tl.num_programs(0) * ROWS + rows) * parts

    for tile in range(bound(first), bound(tl.minimum(first + span, tl.cdiv(count, N)))):
        keys = tile * N + tl.arange(0, N)
        key = operand(load_sorted(K, KeyOrder, batch_head, keys, count, HEAD_DIM, D), dtype)
        value = operand(load_sorted(V, KeyOrder, batch_head, keys, count, HEAD_DIM, D), dtype)
        logits = tl.dot(operand(query, dtype), tl.trans(key)) * log2_scale
        tl.store(Summaries + starts + tile, tl.sum(logits, 1) / N + tl.log2(N * 1.0))
        logits = tl.where((keys < count)[None, :], logits, float("-inf"))
        top = tl.maximum(tl.max(logits, 1), -1e30)
        weights = tl.exp2(logits - top[:, None])
        total = tl.sum(weights, 1)
        average = tl.dot(operand(weights, dtype), value) / tl.where(total == 0, 1.0, total)[:, None]
        tl.store(Outputs + (starts + tile)[:, None] * D + tl.arange(0, D)[None, :], average)
        tl.store(Masses + starts + tile, top + tl.log2(total + 1e-30))


def _tiling(roomy: bool, dim: int, tile_keys: int) -> tuple[int, int, int]:
    """Rows, warps and stages."""
    if dim == 256:
        return 64, 8, 1
    if roomy:
        return (128, 8, 3) if dim == 128 else (64, 4, 3)
    return 128, 8, 1 + (tile_keys * dim <= 64 * 128)


def _in_parts(
    program: Recorder, tokens: Sorted, log2_scale: float, samples: range, tile_keys: int
) -> tuple[torch.Tensor, ...]:
    query, key, dim = tokens.query, tokens.key, tokens.dims["D"]
    tiles = -(-key.shape[2] // tile_keys)
    sizes = (len(tokens.query_order), len(samples), tiles)
    outputs = program.empty(torch.bfloat16, *sizes, dim)
    masses, summaries = (program.empty(torch.float32, *sizes) for _ in range(2))
    rows, warps, stages = _tiling(tokens.roomy, dim, tile_keys)
    program.launch(
        _attend_in_parts, (len(samples) // rows, _SPANS, sizes[0]),
        outputs, masses, summaries, strided(query), strided(key), strided(tokens.value),
        tokens.query_order, tokens.key_order, tokens.key_counts, log2_scale,
        query.shape[2], key.shape[2], samples.start, tiles, -(-tiles // _SPANS),
        ROWS=rows, N=tile_keys, **tokens.dims, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return outputs, masses, summaries


@triton.jit(do_not_specialize=["query_length", "key_length", "first_sample", "tiles"])
def _try_densities(
    Errors: tl.tensor,  # [B * H, SAMPLE_ROWS, DENSITIES]
    Outputs: tl.tensor,
    Masses: tl.tensor,
    Summaries: tl.tensor,
    ValueMeans: tl.tuple,
    Worth: tl.tensor,
    Thresholds: tl.tensor,
    Counts: tl.tensor,
    query_length: tl.int32,
    key_length: tl.int32,
    first_sample: tl.int32,
    tiles: tl.int32,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    batch_head, sample = tl.program_id(1).to(tl.int64), first_sample + tl.program_id(0)
    start = (batch_head * tl.num_programs(0) + tl.program_id(0)) * tiles
    block = _place(sample, query_length) // ROWS
    Worth += (batch_head * tl.cdiv(query_length, ROWS) + block) * tiles
    count, rungs = kept_count(ValueMeans, Counts, batch_head, key_length), tl.arange(0, DENSITIES)
    thresholds = tl.load(Thresholds + batch_head * DENSITIES + rungs)
    whole, needed = count // N, tl.cdiv(count, N)

    tops = tl.full([_STEP], -1e30, tl.float32)
    for first in range(0, bound(needed), _STEP):
        tile = first + tl.arange(0, _STEP)
        tops = tl.maximum(tops, tl.load(Masses + start + tile, tile < needed, other=-1e30))
    top, acc = tl.max(tops, 0), tl.zeros([DENSITIES, D], tl.float32)
    totals = tl.zeros([DENSITIES, _STEP], tl.float32)
    for first in range(0, bound(needed), _STEP):
        tile = first + tl.arange(0, _STEP)
        worth = tl.load(Worth + tile, tile < whole)
        skipped = (worth[None, :] <= thresholds[:, None]) & (tile < whole)[None, :]
        mass = tl.exp2(tl.load(Masses + start + tile, tile < needed, other=float("-inf")) - top)
        summary = tl.exp2(tl.load(Summaries + start + tile, tile < whole, other=0.0) - top)
        ran = operand(tl.where(skipped, 0.0, mass[None, :]), tl.bfloat16)
        stood_in = operand(tl.where(skipped, summary[None, :], 0.0), tl.bfloat16)
        offsets = (start + tile)[:, None] * D + tl.arange(0, D)[None, :]
        outputs = tl.load(Outputs + offsets, (tile < needed)[:, None], other=0.0)
        means = load_rows(ValueMeans, batch_head, tile, tile < whole, HEAD_DIM, D)
        acc = tl.dot(ran, operand(outputs, tl.bfloat16), acc)
        acc = tl.dot(stood_in, operand(means, tl.bfloat16), acc)
        totals += ran.to(tl.float32) + stood_in.to(tl.float32)
    acc /= (tl.sum(totals, 1) + 1e-30)[:, None]
    is_dense = (rungs == DENSITIES - 1)[:, None]
    acc -= tl.where(is_dense, 0.0, tl.sum(tl.where(is_dense, acc, 0.0), 0)[None, :])
    tl.store(Errors + (batch_head * SAMPLE_ROWS + sample) * DENSITIES + rungs, tl.sum(acc * acc, 1))


@triton.jit
def _sum_rows(Sums: tl.tensor, Errors: tl.tensor) -> None:
    batch_head, rungs = tl.program_id(0).to(tl.int64), tl.arange(0, DENSITIES)
    rows = batch_head * SAMPLE_ROWS + tl.arange(0, SAMPLE_ROWS)
    errors = tl.load(Errors + rows[:, None] * DENSITIES + rungs[None, :])
    tl.store(Sums + batch_head * DENSITIES + rungs, tl.sum(errors, 0))


def errors_by_density(
    program: Recorder, tokens: Sorted, ranking: Ranking, log2_scale: float, shape: Shape
) -> torch.Tensor:
    """[B * H, densities]: the rows' squared error. In the last place, their squared size."""
    batch_heads, _, tiles = ranking.worth.shape
    errors = program.empty(torch.float32, batch_heads, scheme.SAMPLE_ROWS, scheme.DENSITIES)
    at_once = 2 * shape.tile_keys  # their parts take as much memory as k and v
    for first in range(0, scheme.SAMPLE_ROWS, at_once):
        rows = range(first, first + at_once)
        parts = _in_parts(program, tokens, log2_scale, rows, shape.tile_keys)
        program.launch(
            _try_densities, (at_once, batch_heads),
            errors, *parts, strided(ranking.value_means), ranking.worth, ranking.thresholds,
            tokens.key_counts, tokens.query.shape[2], tokens.key.shape[2], first, tiles,
            ROWS=shape.block_rows, N=shape.tile_keys, **tokens.dims, num_stages=2,
        )  # fmt: skip
    sums = program.empty(torch.float32, batch_heads, scheme.DENSITIES)
    program.launch(_sum_rows, (batch_heads,), sums, errors)
    return sums
