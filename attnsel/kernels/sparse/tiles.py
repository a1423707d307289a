"""Each tile's summary, its worth to each block of queries, and the lists of those that run."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.forward.tile_lists import HEADER, TileLists
from attnsel.kernels.numerics import bound, to_half
from attnsel.kernels.program import Recorder
from attnsel.kernels.sparse import scheme
from attnsel.kernels.sparse.centroids import moments
from attnsel.kernels.sparse.order import Sorted
from attnsel.kernels.sparse.scheme import Shape
from attnsel.kernels.sparse.tokens import (
    SAMPLED_SCORES,
    finite,
    kept_count,
    load_rows,
    load_sorted,
    operand,
    scattered,
    strided,
    threshold,
)

ALWAYS = tl.constexpr(scheme.ALWAYS)
VOTERS = tl.constexpr(scheme.VOTERS)
DENSITIES = tl.constexpr(scheme.DENSITIES)
_STEP = tl.constexpr(64)  # tiles at a time


class Ranking(NamedTuple):
    """Of the whole tiles. A last one that is not whole always runs."""

    key_means: torch.Tensor  # [B, H, tiles, head dim]
    value_means: torch.Tensor
    worth: torch.Tensor  # int32 [B * H, blocks, tiles]
    thresholds: torch.Tensor  # [B * H, densities]: at each density, the worth above which tiles run


@triton.jit
def _tile_moments(
    X: tl.tuple,
    Order: tl.tensor,
    batch_head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """Each channel's mean and variance."""
    ROWS: tl.constexpr = 4096 // D
    sums, squares = tl.zeros([D], tl.float32), tl.zeros([D], tl.float32)
    for start in range(0, N, ROWS):
        places = first + start + tl.arange(0, ROWS)
        x = load_sorted(X, Order, batch_head, places, count, HEAD_DIM, D).to(tl.float32)
        sums, squares = sums + tl.sum(x, 0), squares + tl.sum(x * x, 0)
    mean = sums / N
    return mean, tl.maximum(squares / N - mean * mean, 0.0)


@triton.jit(do_not_specialize=["key_length", "tiles"])
def _summarise(
    KeyMeans: tl.tensor,
    ValueMeans: tl.tensor,
    Spreads: tl.tensor,  # [B * H, tiles, 2]: log2 of the logits' variance, and of the values'
    K: tl.tuple,
    V: tl.tuple,
    KeyOrder: tl.tensor,
    Counts: tl.tensor,
    Moments: tl.tensor,
    key_length: tl.int32,
    tiles: tl.int32,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    index, is_value = (tl.program_id(0) // 2).to(tl.int64), tl.program_id(0) % 2 == 1
    batch_head, first = index // tiles, tl.program_id(0) // 2 % tiles * N
    count, channels = kept_count(K, Counts, batch_head, key_length), tl.arange(0, D)
    KeyOrder += batch_head * key_length
    if is_value:
        mean, variance = _tile_moments(V, KeyOrder, batch_head, first, count, N, HEAD_DIM, D)
    else:
        mean, variance = _tile_moments(K, KeyOrder, batch_head, first, count, N, HEAD_DIM, D)
        variance *= moments(Moments, 2 * batch_head, D, D)[1]
    Means = (ValueMeans if is_value else KeyMeans) + index * HEAD_DIM
    tl.store(Means + channels, to_half(mean, Means.dtype.element_ty), channels < HEAD_DIM)
    tl.store(Spreads + tl.program_id(0), tl.log2(tl.sum(variance, 0) + 1e-30))


@triton.jit
def _summary_logits(
    voters: tl.tensor,
    KeyMeans: tl.tuple,
    batch_head: tl.tensor,
    tile: tl.tensor,
    whole: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    means = load_rows(KeyMeans, batch_head, tile, tile < whole, HEAD_DIM, voters.shape[1])
    return tl.dot(voters, tl.trans(operand(means, means.dtype)))


@triton.jit(
    do_not_specialize=["query_length", "key_length", "tiles", "dense_blocks", "dense_tiles"]
)
def _rank(
    Worth: tl.tensor,
    Q: tl.tuple,
    KeyMeans: tl.tuple,
    Spreads: tl.tensor,
    QueryOrder: tl.tensor,
    Counts: tl.tensor,
    log2_scale: tl.float32,
    query_length: tl.int32,
    key_length: tl.int32,
    tiles: tl.int32,
    dense_blocks: tl.int32,
    dense_tiles: tl.int32,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """The error that a tile saves grows with its weight, and with its spread."""
    blocks, index = tl.cdiv(query_length, ROWS), tl.program_id(0).to(tl.int64)
    batch_head, block = index // blocks, tl.program_id(0) % blocks
    whole = kept_count(Q, Counts, batch_head, key_length) // N
    height = tl.minimum(query_length - block * ROWS, ROWS)
    places = block * ROWS + (2 * tl.arange(0, VOTERS) + 1) * height // (2 * VOTERS)
    QueryOrder += batch_head * query_length
    voters = finite(load_sorted(Q, QueryOrder, batch_head, places, query_length, HEAD_DIM, D))
    voters = operand(voters, voters.dtype)

    # Each column keeps a log-sum-exp of its own, so that the loop reduces nothing.
    top, total = tl.full([VOTERS, _STEP], -1e30, tl.float32), tl.zeros([VOTERS, _STEP], tl.float32)
    for first in range(0, bound(whole), _STEP):
        tile = first + tl.arange(0, _STEP)
        logits = _summary_logits(voters, KeyMeans, batch_head, tile, whole, HEAD_DIM) * log2_scale
        logits = tl.where((tile < whole)[None, :], logits, float("-inf"))
        new_top = tl.maximum(top, logits)
        top, total = new_top, total * tl.exp2(top - new_top) + tl.exp2(logits - new_top)
    row_top = tl.max(top, 1)
    lse = row_top + tl.log2(tl.sum(total * tl.exp2(top - row_top[:, None]), 1) + 1e-30)
    for first in range(0, bound(whole), _STEP):
        tile = first + tl.arange(0, _STEP)
        logits = _summary_logits(voters, KeyMeans, batch_head, tile, whole, HEAD_DIM) * log2_scale
        logits -= lse[:, None]
        best = tl.max(logits, 0)
        worth = best + tl.log2(tl.sum(tl.exp2(logits - best[None, :]), 0))
        for side in tl.static_range(2):
            worth += tl.load(Spreads + (batch_head * tiles + tile) * 2 + side, tile < whole)
        worth = tl.where(worth > -8000, tl.minimum(worth, 8000), -8000) * 2**16
        is_outlier = (block < dense_blocks) | (tile < dense_tiles)
        worth = tl.where(is_outlier, ALWAYS, worth.to(tl.int32) + 2**29)
        tl.store(Worth + index * tiles + tile, worth, tile < whole)


@triton.jit(do_not_specialize=["heads", "key_length", "blocks", "tiles"])
def _find_thresholds(
    Thresholds: tl.tensor,
    Worth: tl.tensor,
    Counts: tl.tensor,
    lowest_density: tl.float32,
    heads: tl.int32,
    key_length: tl.int32,
    blocks: tl.int32,
    tiles: tl.int32,
    N: tl.constexpr,
) -> None:
    batch_head, rung = tl.program_id(0).to(tl.int64), tl.program_id(1)
    whole = kept_count((Worth, heads), Counts, batch_head, key_length) // N
    pairs = scattered(tl.arange(0, SAMPLED_SCORES), blocks * whole).to(tl.int32)
    block = pairs // tl.maximum(whole, 1)
    sample = tl.load(Worth + (batch_head * blocks + block) * tiles + (pairs - block * whole))
    density = tl.exp2(tl.log2(lowest_density) * (1 - rung / (DENSITIES - 1)))
    found = tl.minimum(threshold(sample, density), ALWAYS - 1)
    tl.store(Thresholds + batch_head * tl.num_programs(1) + rung, found)


def rank(
    program: Recorder, tokens: Sorted, log2_scale: float, shape: Shape, density: float | None
) -> Ranking:
    """With thresholds for `density`, or else for each of the densities that a head may try."""
    query, key, counts = tokens.query, tokens.key, tokens.key_counts
    (batch, heads, query_length, head_dim), key_length = query.shape, key.shape[2]
    blocks, tiles = -(-query_length // shape.block_rows), -(-key_length // shape.tile_keys)
    means = [program.empty(query.dtype, batch, heads, tiles, head_dim) for _ in range(2)]
    spreads = program.empty(torch.float32, batch * heads, tiles, 2)
    program.launch(
        _summarise, (spreads.numel(),),
        *means, spreads, strided(key), strided(tokens.value), tokens.key_order, counts,
        tokens.moments, key_length, tiles,
        N=shape.tile_keys, **tokens.dims, num_warps=1,
    )  # fmt: skip
    worth = program.empty(torch.int32, batch * heads, blocks, tiles)
    program.launch(
        _rank, (batch * heads * blocks,),
        worth, strided(query), strided(means[0]), spreads, tokens.query_order, counts, log2_scale,
        query_length, key_length, tiles, shape.dense_blocks, shape.dense_tiles,
        ROWS=shape.block_rows, N=shape.tile_keys, **tokens.dims, num_stages=2,
    )  # fmt: skip
    thresholds = program.empty(torch.int32, batch * heads, 1 if density else scheme.DENSITIES)
    lowest_density = float(density or scheme.LOWEST_DENSITY)
    program.launch(
        _find_thresholds, thresholds.shape,
        thresholds, worth, counts, lowest_density, heads, key_length, blocks, tiles,
        N=shape.tile_keys, num_warps=8,
    )  # fmt: skip
    return Ranking(means[0], means[1], worth, thresholds)


@triton.jit(do_not_specialize=["heads", "key_length", "blocks", "tiles", "dense_blocks"])
def _list_tiles(
    Lists: tl.tensor,
    Seen: tl.tensor,
    Densities: tl.tensor,  # [B * H * blocks]
    Worth: tl.tensor,
    Thresholds: tl.tensor,
    Errors: tl.tensor,  # `samples.errors_by_density`, or None for one threshold
    Counts: tl.tensor,
    allowed: tl.float32,  # squared
    heads: tl.int32,
    key_length: tl.int32,
    blocks: tl.int32,
    tiles: tl.int32,
    dense_blocks: tl.int32,
    N: tl.constexpr,
) -> None:
    index, batch_heads = tl.program_id(0).to(tl.int64), tl.num_programs(0) // blocks
    batch_head, block = index // blocks, tl.program_id(0) % blocks
    if Errors is None:
        cutoff = tl.load(Thresholds + batch_head)
    else:  # the least density at which the rows are within the budget, as at every higher one
        rungs = tl.arange(0, DENSITIES)
        Errors += batch_head * DENSITIES
        is_within = tl.load(Errors + rungs) <= allowed * tl.load(Errors + DENSITIES - 1)
        rung = tl.max(tl.where(is_within | (rungs == DENSITIES - 1), 0, rungs + 1), 0)
        cutoff = tl.load(Thresholds + batch_head * DENSITIES + rung)

    # The dense blocks take longest, so those of all the heads start first.
    later = (batch_heads - 1 - batch_head) * dense_blocks + index
    item = tl.where(block < dense_blocks, batch_head * dense_blocks + block, later)
    Lists += item * (HEADER + tiles + tl.cdiv(tiles, N))
    Seen += item * (1 + tl.cdiv(tiles, N)) * N
    count = kept_count((Worth, heads), Counts, batch_head, key_length)
    whole, is_ragged, places = count // N, (count % N > 0).to(tl.int32), tl.arange(0, N)
    tl.store(Seen + places, places < count % N, places < is_ragged * N)
    listed = tl.zeros([], tl.int32)
    for first in range(0, bound(whole), N):
        tile = first + places
        runs = tl.load(Worth + index * tiles + tile, tile < whole, other=-1) > cutoff
        tl.store(Lists + HEADER + listed + tl.cumsum(runs.to(tl.int32), 0) - 1, tile, runs)
        tl.store(Seen + is_ragged * N + tile, ~runs & (tile < whole))
        listed += tl.sum(runs.to(tl.int32), 0)
    summaries = tl.where(listed < whole, tl.cdiv(whole, N), 0)
    tl.store(Lists + HEADER + listed, whole, is_ragged > 0)
    for summary in range(bound(summaries)):
        tl.store(Lists + HEADER + listed + is_ragged + summary, tiles + summary)
    tl.store(Lists, tl.program_id(0))
    tl.store(Lists + 1, listed)
    tl.store(Lists + 2, listed + is_ragged + summaries)
    tl.store(Densities + index, 1 - (whole - listed) * N / tl.maximum(count, 1))


def list_tiles(
    program: Recorder,
    tokens: Sorted,
    ranking: Ranking,
    errors: torch.Tensor | None,
    allowed: float,
    shape: Shape,
    densities: torch.Tensor,
) -> TileLists:
    """It also writes each block's density."""
    (batch_heads, blocks, tiles), size = ranking.worth.shape, shape.tile_keys
    items, summaries = batch_heads * blocks, -(-tiles // size)
    lists = program.empty(torch.int32, items, HEADER.value + tiles + summaries)
    seen = program.empty(torch.int8, items, 1 + summaries, size)
    program.launch(
        _list_tiles, (items,),
        lists, seen, densities, ranking.worth, ranking.thresholds, errors, tokens.key_counts,
        allowed**2, *tokens.key.shape[1:3], blocks, tiles, shape.dense_blocks,
        N=size, num_warps=1,
    )  # fmt: skip
    return TileLists(lists, seen, tokens.query_order)
