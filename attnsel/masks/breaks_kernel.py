"""`breaks.read_in_torch` as one Triton kernel, which needs no memory of the mask's size.

Most tiles only repeat the row above them, or the first head. Comparing whole words shows that at
the speed of memory. The other tiles are read row by row.
"""

import math

import torch
import triton
import triton.language as tl

from attnsel.masks import breaks

COUNT, HEADS_DIFFER, IS_BIAS, HAS_OTHER_VALUES, IS_OUTWEIGHED, BREAKS = map(tl.constexpr, range(6))
_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(512)
_GAP, _OFFSET = tl.constexpr(breaks.HIDING_GAP), tl.constexpr(breaks.LARGEST_OFFSET)


@triton.jit
def _values(Plane: tl.tensor, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Hidden outside the mask."""
    _, width, row_stride, column_stride = sizes
    is_there = (columns >= 0) & (columns < tl.where(rows >= 0, width, 0))
    hidden: tl.constexpr = float("-inf") if Plane.dtype.element_ty.is_floating() else 0
    return tl.load(Plane + rows * row_stride + columns * column_stride, is_there, other=hidden)


@triton.jit
def _kept(
    Plane: tl.tensor, Tops: tl.tensor, sizes: tl.tuple, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    values = _values(Plane, sizes, row, columns)
    if Tops is None:
        return values != 0
    else:
        values = values.to(tl.float32)
        top = tl.load(Tops + row, row >= 0, other=0.0).to(tl.float32)
        return (values == top) & (values != float("-inf"))


@triton.jit
def _changed(
    Plane: tl.tensor, Tops: tl.tensor, sizes: tl.tuple, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return _kept(Plane, Tops, sizes, row, columns) != _kept(Plane, Tops, sizes, row - 1, columns)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _differ(
    Own: tl.tensor, Other: tl.tensor, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    places = (tl.minimum(rows, sizes[0] - 1)[:, None], columns[None, :])
    return _any(_values(Own, sizes, *places) != _values(Other, sizes, *places))


@triton.jit
def _is_settled(Found: tl.tensor, most: tl.tensor, Tops: tl.tensor) -> tl.tensor:
    """As `Reading.settled`. Other programs write meanwhile, so a sum over all the warps decides."""
    index = tl.arange(0, _COLUMNS)
    found = tl.load(Found + index, index <= HAS_OTHER_VALUES, other=0, volatile=True)
    is_dense = (found > tl.where(index == COUNT, most, 0)) & (index < HAS_OTHER_VALUES)
    votes = tl.sum(is_dense.to(tl.int32) + 4 * (found * (index == HAS_OTHER_VALUES)).to(tl.int32))
    return votes > (0 if Tops is None else 4)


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
    column_stride: tl.tensor,  # None for one
    UNIT: tl.constexpr,
    PER_WORD: tl.constexpr,  # elements
) -> None:
    if _is_settled(Found, most, Tops):
        return
    across, down = tl.cdiv(width * UNIT + 2, _COLUMNS), tl.cdiv(length, _ROWS)
    plane, tile = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    batch, head = plane // heads, plane % heads
    first_row, across_at = tile // across * _ROWS, tile % across
    step = 1 if column_stride is None else column_stride.to(tl.int64)
    First, FirstTops, OwnTops = Mask + batch * batch_stride * UNIT, Tops, Tops
    Own = First + head * head_stride * UNIT
    if Tops is not None:
        FirstTops, OwnTops = Tops + (plane - head) * length, Tops + plane * length

    if first_row > 0 or head > 0:
        back = tl.where(head == 0, row_stride, head * head_stride) * (UNIT // PER_WORD)
        Words = Own if PER_WORD == 1 else Own.to(tl.pointer_type(tl.int32))
        sizes = (length, width * (UNIT // PER_WORD), row_stride * (UNIT // PER_WORD), step)
        WORDS: tl.constexpr = _COLUMNS // PER_WORD
        rows, words = first_row + tl.arange(0, _ROWS), across_at * WORDS + tl.arange(0, WORDS)
        # A break also depends on the changes in one row above it and two columns before it.
        nearby = first_row - 1 + tl.minimum(tl.arange(0, 2 * _ROWS), _ROWS)
        differs = _differ(Words, Words - back, sizes, rows, words)
        differs |= _differ(Words, Words - back, sizes, first_row - 1 + tl.arange(0, 1), words)
        differs |= _differ(
            Words, Words - back, sizes, nearby, across_at * WORDS - 2 + tl.arange(0, 2)
        )
        if Tops is not None:
            OtherTops = OwnTops - tl.where(head == 0, 1, head * length)
            differs |= _differ(OwnTops, OtherTops, (length, 1, 1, 1), nearby, tl.arange(0, 1))
        if not differs:
            return

    width *= UNIT
    sizes, columns = (length, width, row_stride * UNIT, step), across_at * _COLUMNS
    columns += tl.arange(0, _COLUMNS)
    for place in range(_ROWS):
        row = tl.minimum(first_row + place, length - 1)
        if Tops is not None:
            values = _values(Own, sizes, row, columns).to(tl.float32)
            top = tl.load(OwnTops + row + 0 * columns).to(tl.float32)
            _note_flaws(Found, values, top, columns < width, tl.load(Reach))
        if head > 0:
            own = _kept(Own, OwnTops, sizes, row, columns)
            others = _kept(First, FirstTops, sizes, row, columns)
            tl.store(Found + HEADS_DIFFER, 1, _any(own != others))
        else:
            is_break = _changed(Own, OwnTops, sizes, row, columns)
            is_break ^= _changed(Own, OwnTops, sizes, row, columns - 1)
            is_break ^= _changed(Own, OwnTops, sizes, row - 1, columns - 1)
            is_break ^= _changed(Own, OwnTops, sizes, row - 1, columns - 2)
            count = tl.sum(is_break.to(tl.int32), 0) * (row == first_row + place)
            if count > 0:
                slots = tl.atomic_add(Found + COUNT, count, sem="relaxed")
                slots += tl.cumsum(is_break.to(tl.int32), 0) - 1
                places = (batch.to(tl.int64) * length + row) * (width + 2) + columns
                tl.store(Found + BREAKS + slots, places, is_break & (slots < most))


def read_in_one_pass(mask: torch.Tensor, reach: torch.Tensor | None, most: int) -> breaks.Reading:
    """A float mask needs one pass before, for each row's largest value."""
    (batch, heads, length, width), size = mask.shape, mask.element_size()
    *strides, step = (
        stride * (count > 1) for count, stride in zip(mask.shape, mask.stride(), strict=True)
    )
    unit = math.gcd(16 // size, mask.data_ptr() // size, width, *strides) if step == 1 else 1
    has_words = unit * size >= 4
    found = torch.zeros(BREAKS.value + most, dtype=torch.int64, device=mask.device)
    tops = None if reach is None else mask.amax(3).contiguous()
    tiles = -(-length // _ROWS.value) * -(-(width + 2) // _COLUMNS.value)
    with torch.cuda.device(mask.get_device()):
        _find_breaks[batch * heads * tiles,](
            found, mask.view(torch.uint8) if reach is None else mask, tops, reach, most, heads,
            length, width // unit, *(each // unit for each in strides), None if step == 1 else step,
            UNIT=unit, PER_WORD=4 // size if has_words else 1, num_warps=4 if has_words else 16,
        )  # fmt: skip
    found = found.cpu()
    count, heads_differ, *flaws = found[: BREAKS.value].tolist()
    places = None
    if count <= most and not heads_differ:
        places = tuple(sorted(found[BREAKS.value : BREAKS.value + count].tolist()))
    return breaks.Reading(places, *map(bool, flaws)).settled(reach)
