"""Where an item of the Hopper kernel lies: its head, its rows, and their addresses."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnsel.kernels.forward import hopper_schedule
from attnsel.kernels.forward.tile_lists import list_of
from attnsel.kernels.numerics import STRIDE_UNIT

ROWS = gl.constexpr(hopper_schedule.GROUP_ROWS)
GROUPS = gl.constexpr(hopper_schedule.GROUPS)
N = gl.constexpr(128)  # keys in a tile


class Sizes(NamedTuple):
    heads: gl.tensor
    kv_heads: gl.tensor
    query_length: gl.tensor
    key_length: gl.tensor
    tiles: gl.tensor
    items: gl.tensor
    wide_heads: gl.tensor
    narrow_groups: gl.tensor


@gluon.jit
def locate(item: gl.tensor, sizes: Sizes, Lists: gl.tensor, CAUSAL: gl.constexpr) -> gl.tuple:
    """An item's head, and the range of query rows that it covers."""
    if Lists is not None:
        item = gl.load(list_of(Lists, item, sizes.tiles), item < sizes.items, other=0)
    query_length, wide_heads = sizes.query_length, sizes.wide_heads
    wide_items = wide_heads * gl.cdiv(query_length, GROUPS * ROWS)
    narrow = item >= wide_items
    height = gl.where(narrow, sizes.narrow_groups, GROUPS) * ROWS
    blocks = gl.cdiv(query_length, height)
    index = gl.where(narrow, item - wide_items, item)
    block = blocks - 1 - index % blocks if CAUSAL else index % blocks
    batch_head = gl.where(narrow, wide_heads, 0) + index // blocks
    return batch_head, block * height, gl.minimum(block * height + height, query_length)


@gluon.jit
def keys_of(batch_head: gl.tensor, sizes: Sizes, Counts: gl.tensor) -> gl.tuple:
    """The K/V head that a query head reads, and how many keys it holds."""
    kv_batch_head = batch_head // (sizes.heads // sizes.kv_heads)
    return kv_batch_head, gl.load(Counts + kv_batch_head)


@gluon.jit
def row_pointers(
    tensor: gl.tuple,
    sizes: Sizes,
    QueryOrder: gl.tensor,
    span: gl.tuple,
    D: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """To a warpgroup's rows of the query or the output; and which elements exist."""
    Base, batch_stride, head_stride, row_stride = tensor
    batch_head, first_row, end_row = span
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    present, channels = rows < end_row, gl.arange(0, D, gl.SliceLayout(0, LAYOUT))[None, :]
    if QueryOrder is not None:
        rows = gl.load(QueryOrder + batch_head.to(gl.int64) * sizes.query_length + rows, present)
    start = batch_head // sizes.heads * batch_stride + batch_head % sizes.heads * head_stride
    starts = (start + rows * row_stride) * STRIDE_UNIT
    return Base + starts[:, None] + channels, present[:, None] & (channels < HEAD_DIM)
