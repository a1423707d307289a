"""Drawing the rows to check: by their sizes and their queries' sizes, and evenly."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.balance import balance_exponents, power_of_two
from attnsel.kernels.check import scheme
from attnsel.kernels.check.views import (
    Problem,
    head_of,
    kept_keys,
    load_rows,
    squared_norms,
    unpacked,
    view,
)
from attnsel.kernels.numerics import INTERPRETED, bound
from attnsel.kernels.program import Recorder

BLOCK, PROBES = tl.constexpr(scheme.BLOCK), tl.constexpr(scheme.PROBES)
EVEN, BY_SIZE = tl.constexpr(scheme.EVEN), tl.constexpr(scheme.BY_SIZE)
BY_BOTH, BY_REACH = tl.constexpr(scheme.BY_BOTH), tl.constexpr(scheme.BY_REACH)
GOLDEN_RATIO = tl.constexpr(scheme.GOLDEN_RATIO)
# A sample's planes, and a head's totals. A block has the same totals of its own.
SPREAD, SIZE, REACH, SAMPLE_PLANES = map(tl.constexpr, range(4))
SIZES, BOTHS, REACHES, KEY_PEAK, TOTALS = map(tl.constexpr, range(5))
_DRAWS = tl.constexpr(128 if INTERPRETED else 16)  # of one program
_STEP = tl.constexpr(256)  # blocks at a time


class Sample(NamedTuple):
    rows: torch.Tensor  # int32 [B * H, samples], rising
    facts: torch.Tensor
    """[B * H, SAMPLE_PLANES, samples]. A sample's spread is how many rows it stands for."""
    totals: torch.Tensor  # [B * H, TOTALS]


@triton.jit
def _probe(
    Probes: tl.tensor,  # [B * H, 2, D]: K's mean, and the gains that balance the channels
    Q: tl.tuple,
    K: tl.tuple,
    Keep: tl.tuple,
    sizes: tl.tuple,
    BALANCED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    heads, kv_heads, length, key_length = unpacked(sizes)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    places, every = 2 * tl.arange(0, PROBES).to(tl.int64) + 1, tl.full([PROBES], 1, tl.int1)
    rows, keys = places * length // (2 * PROBES), places * key_length // (2 * PROBES)
    query = load_rows(head_of(Q, batch, head), rows, every, HEAD_DIM, D).to(tl.float32)
    kept = kept_keys(None if Keep is None else head_of(Keep, batch, head, 1), keys, every)
    Keys = head_of(K, batch, head // (heads // kv_heads))
    key = load_rows(Keys, keys, kept, HEAD_DIM, D).to(tl.float32)
    mean = tl.sum(key, 0) / tl.maximum(tl.sum(kept.to(tl.float32), 0), 1.0)
    key = tl.where(kept[:, None], key - mean[None, :], 0.0)
    exponents = balance_exponents(tl.sum(query * query, 0), tl.sum(key * key, 0), HEAD_DIM)
    Probes += tl.program_id(0).to(tl.int64) * 2 * D
    tl.store(Probes + tl.arange(0, D), mean)
    tl.store(Probes + D + tl.arange(0, D), power_of_two(exponents if BALANCED else 0 * exponents))


@triton.jit
def _weigh(
    Weights: tl.tensor,  # [B * H, blocks, 2, BLOCK]: each row's size and reach
    Blocks: tl.tensor,  # [B * H, TOTALS, blocks]
    Result: tl.tuple,
    Probes: tl.tensor,  # None, like K, where the logits' noise is not wanted
    Q: tl.tuple,
    K: tl.tuple,
    Keep: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A program takes one block of rows, and its share of the keys."""
    heads, kv_heads, length, key_length = unpacked(sizes)
    batch_head, block, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    rows, peaks = block * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    result = load_rows(head_of(Result, batch, head), rows, rows < length, HEAD_DIM, D)
    query = load_rows(head_of(Q, batch, head), rows, rows < length, HEAD_DIM, D)
    size = squared_norms(result)
    if Probes is None:
        reach = squared_norms(query)
    else:
        Probe = Probes + batch_head * 2 * D + tl.arange(0, D)[None, :]
        mean, gains = tl.load(Probe), tl.load(Probe + D)
        reach, inverse = squared_norms(query * gains), 1.0 / gains
        Keys = head_of(K, batch, head // (heads // kv_heads))
        Kept = None if Keep is None else head_of(Keep, batch, head, 1)
        for start in range(bound(block * BLOCK), bound(key_length), bound(blocks * BLOCK)):
            keys = start + tl.arange(0, BLOCK)
            kept = kept_keys(Kept, keys, keys < key_length)
            key = (load_rows(Keys, keys, kept, HEAD_DIM, D) - mean) * inverse
            peaks = tl.maximum(peaks, tl.where(kept, squared_norms(key), 0.0))
    Rows = Weights + (batch_head * blocks + block) * 2 * BLOCK + tl.arange(0, BLOCK)
    tl.store(Rows, size)
    tl.store(Rows + BLOCK, reach)
    Blocks += batch_head * TOTALS * blocks + block
    tl.store(Blocks + SIZES * blocks, tl.sum(size, 0))
    tl.store(Blocks + BOTHS * blocks, tl.sum(size * reach, 0))
    tl.store(Blocks + REACHES * blocks, tl.sum(reach, 0))
    tl.store(Blocks + KEY_PEAK * blocks, tl.max(peaks, 0))


@triton.jit
def _chance(count: tl.tensor, sums: tl.tuple, rates: tl.tuple) -> tl.tensor:
    """Of some rows. A sum that is of no use, such as NaN, has a rate of zero."""
    chance = count.to(tl.float32) * rates[0]
    for each in tl.static_range(3):
        chance += tl.where(rates[each + 1] > 0, sums[each] * rates[each + 1], 0.0)
    return chance


@triton.jit
def _rate(share: tl.constexpr, total: tl.tensor) -> tl.tensor:
    return tl.where((total > 1e-36) & (total < 1e36), share / tl.maximum(total, 1e-36), 0.0)


@triton.jit
def _block_sums(Blocks: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> tl.tuple:
    return (
        tl.load(Blocks + SIZES * blocks + block, block < blocks, other=0.0),
        tl.load(Blocks + BOTHS * blocks + block, block < blocks, other=0.0),
        tl.load(Blocks + REACHES * blocks + block, block < blocks, other=0.0),
    )


@triton.jit(do_not_specialize=["length"])
def _draw(
    Rows: tl.tensor,
    Facts: tl.tensor,
    Totals: tl.tensor,
    Weights: tl.tensor,
    Blocks: tl.tensor,
    length: tl.int32,
) -> None:
    """Each draw finds its block, and then its row."""
    batch_head, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(length, BLOCK)
    draws, samples = tl.program_id(1) * _DRAWS + tl.arange(0, _DRAWS), tl.num_programs(1) * _DRAWS
    Blocks += batch_head * TOTALS * blocks
    zeros = tl.zeros([_STEP], tl.float32)
    sizes, boths, reaches, peaks = zeros, zeros, zeros, zeros
    for first in range(0, bound(blocks), _STEP):
        block = first + tl.arange(0, _STEP)
        size, both, reach = _block_sums(Blocks, block, blocks)
        sizes, boths, reaches = sizes + size, boths + both, reaches + reach
        peaks = tl.maximum(peaks, tl.load(Blocks + KEY_PEAK * blocks + block, block < blocks, 0.0))
    totals = (tl.sum(sizes, 0), tl.sum(boths, 0), tl.sum(reaches, 0))
    rates = (
        EVEN / length.to(tl.float32),
        _rate(BY_SIZE, totals[0]), _rate(BY_BOTH, totals[1]), _rate(BY_REACH, totals[2]),
    )  # fmt: skip
    whole = _chance(length, totals, rates)
    if tl.program_id(1) == 0:
        for each in tl.static_range(3):
            tl.store(Totals + batch_head * TOTALS + each, totals[each])
        tl.store(Totals + batch_head * TOTALS + KEY_PEAK, tl.max(peaks, 0))

    shift = draws * GOLDEN_RATIO
    left = (draws + 0.25 + 0.5 * (shift - tl.floor(shift))) * (whole / samples)
    found, passed = tl.zeros([_DRAWS], tl.int32), tl.zeros([_DRAWS], tl.float32)
    before = tl.zeros([], tl.float32)
    for first in range(0, bound(blocks), _STEP):
        block = first + tl.arange(0, _STEP)
        count = tl.minimum(tl.maximum(length - block * BLOCK, 0), BLOCK)
        chances = _chance(count, _block_sums(Blocks, block, blocks), rates)
        ends = (before + tl.cumsum(chances, 0))[None, :]
        is_passed = (ends <= left[:, None]) & (block < blocks - 1)[None, :]
        found += tl.sum(is_passed.to(tl.int32), 1)
        passed = tl.maximum(passed, tl.max(tl.where(is_passed, ends, 0.0), 1))
        before += tl.sum(chances, 0)

    places = tl.arange(0, BLOCK)[None, :]
    Weights += ((batch_head * blocks + found) * 2 * BLOCK)[:, None] + places
    size, reach = tl.load(Weights), tl.load(Weights + BLOCK)
    rows = found[:, None] * BLOCK + places
    chances = _chance(rows < length, (size, size * reach, reach), rates)
    is_passed = (tl.cumsum(chances, 1) <= (left - passed)[:, None]) & (rows < length - 1)
    place = tl.minimum(tl.sum(is_passed.to(tl.int32), 1), BLOCK - 1)
    is_drawn = places == place[:, None]
    tl.store(Rows + batch_head * samples + draws, found * BLOCK + place)
    Facts += batch_head * SAMPLE_PLANES * samples + draws
    tl.store(Facts + SPREAD * samples, whole / samples / tl.sum(tl.where(is_drawn, chances, 0), 1))
    tl.store(Facts + SIZE * samples, tl.sum(tl.where(is_drawn, size, 0.0), 1))
    tl.store(Facts + REACH * samples, tl.sum(tl.where(is_drawn, reach, 0.0), 1))


def draw(
    program: Recorder, problem: Problem, result: torch.Tensor, other: torch.Tensor | None = None
) -> Sample:
    """Among the rows of `result`. Their reach is that of `other`, or of the balanced queries."""
    (batch, heads, length, _), arguments = result.shape, problem.arguments
    batch_heads, blocks = batch * heads, -(-length // scheme.BLOCK)
    samples = problem.rules.samples(length)
    weights = program.empty(torch.float32, batch_heads, blocks, 2, scheme.BLOCK)
    sums = program.empty(torch.float32, batch_heads, TOTALS.value, blocks)
    if other is None:
        probes = program.empty(torch.float32, batch_heads, 2, problem.dims["D"])
        inputs = [probes, *(arguments[name] for name in ("Q", "K", "Keep", "sizes"))]
        program.launch(_probe, (batch_heads,), *inputs, problem.rules.balanced, **problem.dims)
    else:
        inputs = [None, view(other), None, None, (16 * heads, 16 * heads, 16 * length, 0)]
    grid = (batch_heads, blocks)
    program.launch(_weigh, grid, weights, sums, view(result), *inputs, **problem.dims, num_warps=8)
    sample = Sample(
        program.empty(torch.int32, batch_heads, samples),
        program.empty(torch.float32, batch_heads, SAMPLE_PLANES.value, samples),
        program.empty(torch.float32, batch_heads, TOTALS.value),
    )
    program.launch(_draw, (batch_heads, samples // _DRAWS.value), *sample, weights, sums, length)
    return sample


@triton.jit
def estimate(terms: tl.tensor, total: tl.tensor) -> tl.tuple:
    """From each sample's share of a squared error: the relative error; its square with a margin.

    Both are NaN if the result is not finite.
    """
    squared, count = tl.sum(terms, 0), terms.shape[0]
    shares = terms / tl.maximum(squared, 1e-37) - 1.0 / count
    margin = 1 + tl.sqrt(tl.sum(shares * shares, 0))
    squared = squared / tl.maximum(total, 1e-37) + 0.0 * total
    return tl.sqrt(squared), squared * margin
