"""Listing the tiles that a mask leaves visible: the whole ones, and then those on an edge."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.forward.tile_lists import HEADER
from attnsel.kernels.masking import EDGES, own_part
from attnsel.kernels.numerics import bound
from attnsel.kernels.program import Recorder

HIDDEN, EDGE, WHOLE = map(tl.constexpr, range(3))
_TILES, _STEP = tl.constexpr(32), tl.constexpr(256)  # at a time


@triton.jit(do_not_specialize=["query_length", "key_length"])
def _classify(
    Kinds: tl.tensor,  # int8 [B, blocks, tiles]
    Mask: tl.tensor,
    query_length: tl.int32,
    key_length: tl.int32,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    blocks, tiles = tl.cdiv(query_length, ROWS), tl.cdiv(key_length, N)
    Mask = own_part(Mask, tl.program_id(0) // blocks, query_length, key_length)
    tile = tl.program_id(1) * _TILES + tl.arange(0, _TILES)
    first = tile[None, :] * N
    if Mask.dtype.element_ty == tl.int32:
        rows = tl.program_id(0) % blocks * ROWS + tl.minimum(tl.arange(0, PADDED_ROWS), ROWS - 1)
        Rows = Mask + tl.minimum(rows, query_length - 1)[:, None] * EDGES
        is_seen = tl.zeros([PADDED_ROWS, _TILES], tl.int1)
        is_whole = is_seen
        for edge in tl.static_range(0, EDGES, 2):
            start, stop = tl.load(Rows + edge), tl.load(Rows + edge + 1)
            is_seen |= tl.maximum(start, first) < tl.minimum(stop, first + N)
            is_whole |= (start <= first) & (first + N <= stop)
    else:
        keys = first + tl.arange(0, N)[:, None]
        bias = tl.load(Mask + keys, keys < key_length, other=float("-inf"))
        is_seen, is_whole = bias != float("-inf"), bias == 0
    kinds = tl.max(is_seen.to(tl.int32), 0) + tl.min(is_whole.to(tl.int32), 0)
    tl.store(Kinds + tl.program_id(0).to(tl.int64) * tiles + tile, kinds, tile < tiles)


@triton.jit(do_not_specialize=["heads", "group", "lines", "length", "line_stride", "stride"])
def _list(
    Lists: tl.tensor,
    Kinds: tl.tensor,
    Counts: tl.tensor,  # of each K/V head's keys, or None
    heads: tl.int32,
    group: tl.int32,
    lines: tl.int32,  # of one sample's kinds: its rows, or its columns
    length: tl.int32,
    line_stride: tl.int32,
    stride: tl.int32,
    REVERSED: tl.constexpr,
) -> None:
    batch_head, line = tl.program_id(0) // lines, tl.program_id(0) % lines
    if REVERSED:  # causal masks have their longest rows last
        line = lines - 1 - line
    Kinds += (batch_head // heads).to(tl.int64) * lines * length + line * line_stride
    List = Lists + tl.program_id(0).to(tl.int64) * (HEADER + length)
    if Counts is not None:  # a head that is sure to miss its budget has none
        length = tl.where(tl.load(Counts + batch_head // group) == 0, 0, length)
    tl.store(List, batch_head * lines + line)
    count = tl.zeros([], tl.int32)
    for turn in tl.static_range(2):
        for first in range(0, bound(length), _STEP):
            index = first + tl.arange(0, _STEP)
            is_next = tl.load(Kinds + index * stride, index < length, other=HIDDEN) == WHOLE - turn
            tl.store(List + HEADER - 1 + count + tl.cumsum(is_next.to(tl.int32), 0), index, is_next)
            count += tl.sum(is_next.to(tl.int32), 0)
        tl.store(List + 1 + turn, count)


def _kinds(
    program: Recorder, mask: torch.Tensor, lengths: tuple[int, int], rows: int, keys: int
) -> torch.Tensor:
    blocks, tiles = -(-lengths[0] // rows), -(-lengths[1] // keys)
    kinds = program.empty(torch.int8, len(mask), blocks, tiles)
    grid = (len(mask) * blocks, -(-tiles // _TILES.value))
    program.launch(_classify, grid, kinds, mask, *lengths, rows, triton.next_power_of_2(rows), keys)
    return kinds


def for_queries(
    program: Recorder,
    mask: torch.Tensor,
    query: torch.Tensor,
    key_counts: torch.Tensor,
    key_length: int,
    tile: tuple[int, int],
) -> torch.Tensor:
    """The `lists` of a `TileLists`, for tiles of so many rows and keys."""
    batch, heads, query_length, _ = query.shape
    kinds = _kinds(program, mask, (query_length, key_length), *tile)
    _, blocks, tiles = kinds.shape
    lists = program.empty(torch.int32, batch * heads * blocks, HEADER.value + tiles)
    sizes = (heads, batch * heads // len(key_counts), blocks, tiles, tiles, 1)
    program.launch(_list, (len(lists),), lists, kinds, key_counts, *sizes, REVERSED=True)
    return lists


def for_keys(
    program: Recorder, mask: torch.Tensor | None, key_length: int, tile: tuple[int, int]
) -> torch.Tensor | None:
    """For a backward: each sample's blocks of queries for each tile. A bias needs no list."""
    if mask is None or mask.dtype != torch.int32:
        return None
    kinds = _kinds(program, mask, (mask.shape[2], key_length), *tile)
    batch, blocks, tiles = kinds.shape
    lists = program.empty(torch.int32, batch * tiles, HEADER.value + blocks)
    sizes = (1, 1, tiles, blocks, 1, tiles)
    program.launch(_list, (len(lists),), lists, kinds, None, *sizes, REVERSED=False)
    return lists
