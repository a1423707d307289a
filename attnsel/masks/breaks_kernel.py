"""`breaks.read_in_torch` as one Triton kernel, which needs no memory of the mask's size."""

import math

import torch
import triton
import triton.language as tl

from attnsel.masks import breaks

COUNT, HEADS_DIFFER, IS_BIAS, HAS_OTHER_VALUES, IS_OUTWEIGHED, BREAKS = map(tl.constexpr, range(6))
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(512)
_GAP, _OFFSET = tl.constexpr(breaks.HIDING_GAP), tl.constexpr(breaks.LARGEST_OFFSET)


@triton.jit
def _values(Plane: tl.tensor, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Hidden outside the mask."""
    length, width, row_stride, column_stride = sizes
    is_there = ((rows >= 0) & (rows < length)) & ((columns >= 0) & (columns < width))
    hidden: tl.constexpr = float("-inf") if Plane.dtype.element_ty.is_floating() else 0
    return tl.load(Plane + rows * row_stride + columns * column_stride, is_there, other=hidden)


@triton.jit
def _kept(
    Plane: tl.tensor, Tops: tl.tensor, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    values = _values(Plane, sizes, rows, columns)
    if Tops is None:
        return values != 0
    else:
        values = values.to(tl.float32)
        top = tl.load(Tops + rows, (rows >= 0) & (rows < sizes[0]), other=0.0).to(tl.float32)
        return (values == top) & (values != float("-inf"))


@triton.jit
def _changed(
    Plane: tl.tensor, Tops: tl.tensor, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return _kept(Plane, Tops, sizes, rows, columns) != _kept(Plane, Tops, sizes, rows - 1, columns)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(flags.to(tl.int32), 1), 0) != 0


@triton.jit
def _note_flaws(
    Found: tl.tensor, values: tl.tensor, top: tl.tensor, is_there: tl.tensor, reach: tl.tensor
) -> None:
    is_open = values != float("-inf")
    gap = tl.where((values != top) & is_open, top - values, float("inf"))
    is_bias = ~(gap >= _GAP) | (is_open & ~(tl.abs(top) <= _OFFSET))
    tl.store(Found + IS_BIAS, 1, _any(is_bias))
    tl.store(Found + HAS_OTHER_VALUES, 1, _any(is_there & (values != 0) & (values != 1)))
    tl.store(Found + IS_OUTWEIGHED, 1, _any(gap < reach))


@triton.jit(
    do_not_specialize=[
        *("most", "heads", "length", "width"),
        *("batch_stride", "head_stride", "row_stride", "column_stride"),
    ]
)
def _find_breaks(
    Found: tl.tensor,  # int64 [BREAKS + most], zeros
    Mask: tl.tensor,
    Tops: tl.tensor,  # [B, H, Sq]: each row's largest value. None, like `Reach`, for bools.
    Reach: tl.tensor,
    most: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    width: tl.int32,  # this and the next three count in UNITs
    batch_stride: tl.int64,
    head_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,  # None for one
    UNIT: tl.constexpr,
) -> None:
    width *= UNIT
    across, down = tl.cdiv(width + 2, _COLUMNS), tl.cdiv(length, _ROWS)
    plane, tile = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    batch, head = plane // heads, plane % heads
    first_row, first_column = tile // across * _ROWS, tile % across * _COLUMNS
    rows = first_row + tl.arange(0, _ROWS)[:, None]
    columns = first_column + tl.arange(0, _COLUMNS)[None, :]
    if column_stride is None:
        sizes = (length, width, row_stride * UNIT, 1)
    else:
        sizes = (length, width, row_stride, column_stride)
    First, FirstTops, OwnTops = Mask + batch * batch_stride * UNIT, Tops, Tops
    Own = First + head * head_stride * UNIT
    if Tops is not None:
        FirstTops, OwnTops = Tops + (plane - head) * length, Tops + plane * length
        values = _values(Own, sizes, rows, columns).to(tl.float32)
        top = tl.load(OwnTops + rows, rows < length, other=0.0).to(tl.float32)
        _note_flaws(Found, values, top, (rows < length) & (columns < width), tl.load(Reach))

    # The first head is compared with its own rows above, and the others with the first.
    others = _kept(First, FirstTops, sizes, rows - (head == 0).to(tl.int32), columns)
    differs = _any((_kept(Own, OwnTops, sizes, rows, columns) != others) & (rows < length))
    if head > 0:
        tl.store(Found + HEADS_DIFFER, 1, differs)
        return
    # A break depends on the changes in one row above it and two columns before it.
    above, before = first_row - 1 + tl.zeros([1, 1], tl.int32), first_column - 2 + tl.arange(0, 2)
    differs |= _any(_changed(Own, OwnTops, sizes, above, columns))
    nearby = tl.minimum(first_row - 1 + tl.arange(0, 2 * _ROWS), first_row + _ROWS - 1)
    differs |= _any(_changed(Own, OwnTops, sizes, nearby[:, None], before[None, :]))
    if differs and tl.atomic_add(Found + COUNT, 0, sem="relaxed") <= most:
        for step in range(_ROWS):
            row = above + 1 + step
            is_break = _changed(Own, OwnTops, sizes, row, columns)
            is_break ^= _changed(Own, OwnTops, sizes, row, columns - 1)
            is_break ^= _changed(Own, OwnTops, sizes, row - 1, columns - 1)
            is_break ^= _changed(Own, OwnTops, sizes, row - 1, columns - 2)
            flags = (is_break & (row < length)).to(tl.int32)
            count = tl.sum(tl.sum(flags, 1), 0)
            if count > 0:
                slots = tl.atomic_add(Found + COUNT, count, sem="relaxed") + tl.cumsum(flags, 1) - 1
                places = (batch.to(tl.int64) * length + row) * (width + 2) + columns
                tl.store(Found + BREAKS + slots, places, (flags != 0) & (slots < most))


def read_in_one_pass(mask: torch.Tensor, reach: torch.Tensor | None, most: int) -> breaks.Reading:
    """A float mask needs one pass before, for each row's largest value."""
    batch, heads, length, width = mask.shape
    *strides, step = (
        stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)
    )
    unit = math.gcd(16, width, *strides) if step == 1 else 1
    found = torch.zeros(BREAKS.value + most, dtype=torch.int64, device=mask.device)
    tops = None if reach is None else mask.amax(3).contiguous()
    tiles = -(-length // _ROWS.value) * -(-(width + 2) // _COLUMNS.value)
    with torch.cuda.device(mask.get_device()):
        _find_breaks[batch * heads * tiles,](
            found, mask.view(torch.uint8) if reach is None else mask, tops, reach, most, heads,
            length, width // unit, *(each // unit for each in strides), None if step == 1 else step,
            UNIT=unit,
        )  # fmt: skip
    found = found.cpu()
    count, heads_differ, *flaws = found[: BREAKS.value].tolist()
    if heads_differ or count > most:
        return breaks.Reading(None, *map(bool, flaws))
    places = found[BREAKS.value : BREAKS.value + count].tolist()
    return breaks.Reading(tuple(sorted(places)), *map(bool, flaws))
