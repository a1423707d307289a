"""Exact attention for sample rows: the error that each density would give, and the error made."""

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
def _place(sample: tl.tensor, length: tl.tensor, QUARTER: tl.constexpr) -> tl.tensor:
    """Evenly spaced in the sorted order, so that every kind of query has its share."""
    return (4 * sample + QUARTER).to(tl.int64) * length // (4 * SAMPLE_ROWS)


@triton.jit
def _store_part(Outputs: tl.tensor, Masses: tl.tensor, parts: tl.tensor, state: tl.tuple) -> None:
    acc, total, top = state
    D: tl.constexpr = acc.shape[1]
    average = acc / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(Outputs + parts[:, None] * D + tl.arange(0, D)[None, :], average)
    tl.store(Masses + parts, top + tl.log2(total + 1e-30))


@triton.jit(do_not_specialize=["query_length", "key_length", "first_sample", "parts", "span"])
def _attend_in_parts(
    Outputs: tl.tensor,  # [B * H, rows, parts, D]: a row's attention over one part of the keys
    Masses: tl.tensor,  # [B * H, rows, parts]: its log-sum-exp there, in log2 units
    Summaries: tl.tensor,  # the same for a tile's summary. Without it, a part is a span.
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
    QUARTER: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    batch_head, rows = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    QueryOrder += batch_head * query_length
    if KeyOrder is not None:
        KeyOrder += batch_head * key_length
    places = _place(first_sample + rows, query_length, QUARTER)
    query = load_sorted(Q, QueryOrder, batch_head, places, query_length, HEAD_DIM, D)
    dtype: tl.constexpr = query.dtype
    count, first = kept_count(K, Counts, batch_head, key_length), tl.program_id(1) * span
    starts = (batch_head * tl.num_programs(0) * ROWS + rows) * parts

    acc, total = tl.zeros([ROWS, D], tl.float32), tl.zeros([ROWS], tl.float32)
    top = total - 1e30
    for tile in range(bound(first), bound(tl.minimum(first + span, tl.cdiv(count, N)))):
        keys = tile * N + tl.arange(0, N)
        key = operand(load_sorted(K, KeyOrder, batch_head, keys, count, HEAD_DIM, D), dtype)
        value = operand(load_sorted(V, KeyOrder, batch_head, keys, count, HEAD_DIM, D), dtype)
        logits = tl.dot(operand(query, dtype), tl.trans(key)) * log2_scale
        if Summaries is not None:
            tl.store(Summaries + starts + tile, tl.sum(logits, 1) / N + tl.log2(N * 1.0))
        logits = tl.where((keys < count)[None, :], logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp2(logits - new_top[:, None])
        if Summaries is not None:
            state = (tl.dot(operand(weights, dtype), value), tl.sum(weights, 1), new_top)
            _store_part(Outputs, Masses, starts + tile, state)
        else:
            rescale = tl.exp2(top - new_top)
            acc = tl.fma(acc, rescale[:, None], tl.dot(operand(weights, dtype), value))
            total, top = total * rescale + tl.sum(weights, 1), new_top
    if Summaries is None:
        _store_part(Outputs, Masses, starts + tl.program_id(1), (acc, total, top))


def _tiling(roomy: bool, dim: int, tile_keys: int | None) -> tuple[int, int, int]:
    """Rows, warps and stages."""
    if dim == 256:
        return 64, 8, 1
    if roomy:
        return (128, 8, 3) if tile_keys and dim == 128 else (64, 4, 3)
    if tile_keys:
        return 128, 8, 1 + (tile_keys * dim <= 64 * 128)
    return (128, 8, 3) if dim == 128 else (64, 4, 2)


def _in_parts(
    program: Recorder, tokens: Sorted, log2_scale: float, samples: range, tile_keys: int | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """With `tile_keys`, the rows that choose, by tile. Without, the rows that check, by span."""
    query, key, counts = tokens.query, tokens.key, tokens.key_counts
    dim, size = tokens.dims["D"], tile_keys or 64
    tiles = -(-key.shape[2] // size)
    sizes = (len(tokens.query_order), len(samples), tiles if tile_keys else _SPANS)
    outputs = program.empty(torch.bfloat16 if tile_keys else torch.float32, *sizes, dim)
    masses = program.empty(torch.float32, *sizes)
    summaries = program.empty(torch.float32, *sizes) if tile_keys else None
    rows, warps, stages = _tiling(tokens.roomy, dim, tile_keys)
    needs_order = tile_keys is not None or counts is not None
    program.launch(
        _attend_in_parts, (len(samples) // rows, _SPANS, sizes[0]),
        outputs, masses, summaries, strided(query), strided(key), strided(tokens.value),
        tokens.query_order, tokens.key_order if needs_order else None, counts, log2_scale,
        query.shape[2], key.shape[2], samples.start, sizes[2], -(-tiles // _SPANS),
        QUARTER=1 if tile_keys else 3, ROWS=rows, N=size, **tokens.dims,
        num_warps=warps, num_stages=stages,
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
    block = _place(sample, query_length, 1) // ROWS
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


@triton.jit(do_not_specialize=["query_length"])
def _compare_rows(
    Squares: tl.tensor,  # [2, B * H * SAMPLE_ROWS]: of the error, and of the exact row
    Outputs: tl.tensor,
    Masses: tl.tensor,
    Out: tl.tuple,
    QueryOrder: tl.tensor,
    query_length: tl.int32,
    SPANS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    batch_head, parts = index // SAMPLE_ROWS, index * SPANS + tl.arange(0, SPANS)
    masses = tl.load(Masses + parts)
    weights = tl.exp2(masses - tl.max(masses, 0))
    outputs = tl.load(Outputs + parts[:, None] * D + tl.arange(0, D)[None, :])
    exact = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    place = _place(index % SAMPLE_ROWS + tl.arange(0, 1), query_length, 3)
    QueryOrder += batch_head * query_length
    actual = load_sorted(Out, QueryOrder, batch_head, place, query_length, HEAD_DIM, D)
    difference = actual.to(tl.float32) - exact[None, :]
    tl.store(Squares + index, tl.sum(difference * difference))
    tl.store(Squares + tl.num_programs(0) + index, tl.sum(exact * exact, 0) + 1e-32)


@triton.jit
def _total(X: tl.tensor, count: tl.tensor) -> tl.tensor:
    sums = tl.zeros([4096], tl.float32)
    for first in range(0, bound(count), 4096):
        places = first + tl.arange(0, 4096)
        sums += tl.load(X + places, places < count, other=0.0)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["blocks", "rows"])
def _sum_up(
    Measured: tl.tensor, Densities: tl.tensor, Squares: tl.tensor, blocks: tl.int32, rows: tl.int32
) -> None:
    tl.store(Measured, _total(Densities, blocks) / blocks)
    tl.store(Measured + 1, tl.sqrt(_total(Squares, rows) / _total(Squares + rows, rows)))


def density_and_error(
    program: Recorder,
    output: torch.Tensor,
    tokens: Sorted,
    densities: torch.Tensor,
    log2_scale: float,
) -> torch.Tensor:
    """Float32 [2], of all heads together. The error is of other rows than those that chose."""
    outputs, masses, _ = _in_parts(program, tokens, log2_scale, range(scheme.SAMPLE_ROWS), None)
    rows = len(masses) * scheme.SAMPLE_ROWS
    squares, measured = program.empty(torch.float32, 2, rows), program.empty(torch.float32, 2)
    program.launch(
        _compare_rows, (rows,),
        squares, outputs, masses, strided(output), tokens.query_order, output.shape[2],
        SPANS=_SPANS, **tokens.dims, num_warps=1,
    )  # fmt: skip
    program.launch(_sum_up, (1,), measured, densities, squares, len(densities), rows, num_warps=8)
    return measured
