"""The Triton passes over q, k and v that `quantise` launches."""

import triton
import triton.language as tl

from attnsel.kernels import scheme
from attnsel.kernels.numerics import INTERPRETED, bound, to_e4m3_words, to_half, to_int8

WIDTH = tl.constexpr(scheme.ROTATION_WIDTH)
SIGNS = tl.constexpr(scheme.ROTATION_SIGNS)
QUERY_NORM_LIMIT = tl.constexpr(scheme.QUERY_NORM_LIMIT)
KEY_NORM_LIMIT = tl.constexpr(scheme.KEY_NORM_LIMIT)
CHUNKS = tl.constexpr(2 if INTERPRETED else 16)  # programs that share one head's statistics
# Strides travel in units of 8 elements. The compiler then knows their alignment without
# specialising on their values, which would recompile for a new length.
STRIDE_UNIT = tl.constexpr(8)


@triton.jit
def _rotation(dtype: tl.constexpr) -> tl.tensor:
    """A Hadamard matrix with signed rows. It multiplies norms by 8."""
    index = tl.arange(0, WIDTH)
    bits = index[:, None] & index[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    flips = (tl.full([WIDTH], SIGNS, tl.int64) >> index).to(tl.int32)
    matrix = tl.where((bits ^ bits >> 1 ^ flips[:, None]) & 1 == 1, -1.0, 1.0)
    return matrix if INTERPRETED else matrix.to(dtype)


@triton.jit
def _rotate(x: tl.tensor, rotation: tl.tensor) -> tl.tensor:
    groups = x.reshape(x.shape[0] * x.shape[1] // WIDTH, WIDTH)
    return tl.dot(groups.to(rotation.dtype), rotation).reshape(x.shape[0], x.shape[1])


@triton.jit
def _row_steps(x: tl.tensor, NORM_LIMIT: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tensor:
    """Each row's smallest quantisation step; NaN where the row is not finite."""
    norm = tl.sqrt(tl.sum(x * x, 1))
    step = tl.maximum(tl.max(tl.abs(x), 1) * (1 / 127), 1e-30)
    if BOUNDED:
        step = tl.maximum(step, norm * (1 / NORM_LIMIT))
    return step + 0.0 * norm


@triton.jit
def _load_rows(
    source: tl.tuple,
    Order: tl.tensor,
    places: tl.tensor,
    channels: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Read one head's rows at `places` among the `count` that are kept; zeros beyond them."""
    Head, row_stride, count = source
    present = places < count
    rows = places if Order is None else tl.load(Order + places, present, other=0)
    offsets = (rows * row_stride * STRIDE_UNIT)[:, None] + channels[None, :]
    return tl.load(Head + offsets, present[:, None] & (channels < HEAD_DIM)[None, :], other=0.0)


@triton.jit
def _list_kept_keys(Keep: tl.tensor, Order: tl.tensor, Count: tl.tensor, length: tl.tensor) -> None:
    BLOCK: tl.constexpr = 2048
    count = 0
    for start in range(0, bound(length), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        kept = tl.load(Keep + keys, keys < length, other=0) != 0
        place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(Order + place, keys, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    tl.store(Count, count)


_KV_SIZES = ["heads", "length", "k_batch", "k_head", "k_row", "v_batch", "v_head", "v_row"]


@triton.jit(do_not_specialize=[*_KV_SIZES, "keep_batch"])
def channel_statistics(
    Keep: tl.tensor,
    keep_batch: tl.int64,
    Counts: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    heads: tl.int32,
    length: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int64,
    Partials: tl.tensor,  # [B * Hkv, 3, CHUNKS, D]: shares of K's mean, V's lowest and highest
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch_head = tl.program_id(0) // (D // WIDTH)
    channels = tl.program_id(0) % (D // WIDTH) * WIDTH + tl.arange(0, WIDTH)
    chunk = tl.program_id(1)
    batch, head = batch_head // heads, batch_head % heads
    count = length if Keep is None else tl.load(Counts + batch)
    K += (batch * k_batch + head * k_head) * STRIDE_UNIT
    V += (batch * v_batch + head * v_head) * STRIDE_UNIT

    share = 1.0 / tl.maximum(count, 1).to(tl.float32)
    key_mean = tl.zeros([ROWS, WIDTH], tl.float32)
    lowest = tl.full([ROWS, WIDTH], float("inf"), tl.float32)
    highest = -lowest
    for start in tl.range(bound(chunk * ROWS), bound(length), CHUNKS * ROWS, num_stages=4):
        places = start + tl.arange(0, ROWS)
        key = _load_rows((K, k_row, length), None, places, channels, HEAD_DIM).to(tl.float32)
        value = _load_rows((V, v_row, length), None, places, channels, HEAD_DIM).to(tl.float32)
        part = key * share + 0.0 * value  # unlike the extremes, a sum keeps NaN
        present = (places < length)[:, None]
        if Keep is not None:  # hidden rows are read too, so that no load waits for another
            present = tl.load(Keep + batch * keep_batch + places[:, None], present, other=0) != 0
            part = tl.where(present, part, 0.0)
        key_mean += part
        lowest = tl.where(present, tl.minimum(lowest, value), lowest)
        highest = tl.where(present, tl.maximum(highest, value), highest)

    Partials += (batch_head.to(tl.int64) * 3 * CHUNKS + chunk) * D + channels
    tl.store(Partials, tl.sum(key_mean, 0))
    tl.store(Partials + CHUNKS * D, tl.min(lowest, 0))
    tl.store(Partials + 2 * CHUNKS * D, tl.max(highest, 0))


@triton.jit
def _quantise_keys(
    source: tl.tuple,
    Order: tl.tensor,
    Partials: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    N: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    D: tl.constexpr = Partials.shape[1]
    channels, count = tl.arange(0, D), source[2]
    mean = tl.sum(tl.load(Partials), 0)
    rotation = _rotation(source[0].dtype.element_ty)
    first, step = bound(tl.program_id(1)), bound(tl.num_programs(1))
    for tile in tl.range(first, bound(tl.cdiv(count, N)), step, num_stages=1):
        places = tile * N + tl.arange(0, N)
        key = _load_rows(source, Order, places, channels, HEAD_DIM)
        # Softmax ignores a shift of every key. Halving keeps float16 in range.
        centred = to_half(key.to(tl.float32) * 0.5 - (mean * 0.5)[None, :], key.dtype)
        rotated = _rotate(centred, rotation)
        steps = _row_steps(rotated, KEY_NORM_LIMIT, BOUNDED)
        tile_step = tl.max(tl.where(places < count, steps, 0.0), 0)
        offsets = places.to(tl.int64)[:, None] * D + channels[None, :]
        tl.store(Out + offsets, to_int8(rotated * (1.0 / tile_step)))
        tl.store(Scale + tile, tile_step * (2 / WIDTH))


@triton.jit
def _scaled_rows(
    source: tl.tuple,
    Order: tl.tensor,
    places: tl.tensor,
    channels: tl.tensor,
    shift: tl.tensor,
    gain: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    value = _load_rows(source, Order, places, channels, HEAD_DIM)
    return (value.to(tl.float32) - shift[None, :]) * gain


@triton.jit
def _quantise_values(
    source: tl.tuple,
    Order: tl.tensor,
    Partials: tl.tensor,
    Out: tl.tensor,
    Affine: tl.tensor,
    HEAD_DIM: tl.constexpr,
    N: tl.constexpr,
    PEAK: tl.constexpr,
) -> None:
    D: tl.constexpr = Partials.shape[1]
    FP8: tl.constexpr = Out.dtype.element_ty != tl.float16
    channels, count = tl.arange(0, D), source[2]
    lowest = tl.where(count > 0, tl.min(tl.load(Partials + CHUNKS * D), 0), 0.0)
    highest = tl.where(count > 0, tl.max(tl.load(Partials + 2 * CHUNKS * D), 0), 0.0)
    if FP8:
        # Centre the channel only so far that no value grows, and so none loses precision.
        middle = 0.5 * lowest + 0.5 * highest
        shift = tl.minimum(
            tl.maximum(middle, tl.minimum(2 * highest, 0.0)), tl.maximum(2 * lowest, 0.0)
        )
        peak = tl.maximum(highest - shift, shift - lowest)
        scale = tl.maximum(peak / PEAK, 1e-36)
    else:
        # A power of two, so that scaling rounds nothing.
        peak = tl.maximum(highest, -lowest)
        exponent = tl.maximum(peak / PEAK, 1e-36).to(tl.int32, bitcast=True) >> 23
        scale = ((exponent + 1) << 23).to(tl.float32, bitcast=True)
        shift = tl.zeros([D], tl.float32)
    if tl.program_id(1) == 0:
        tl.store(Affine + channels, scale)
        # INT8 has no NaN, so a non-finite key or value reaches the output through the shift.
        tl.store(Affine + D + channels, shift + 0.0 * tl.sum(tl.sum(tl.load(Partials), 0), 0))

    gain = (1.0 / scale)[None, :]
    first, step = bound(tl.program_id(1)), bound(tl.num_programs(1))
    for tile in tl.range(first, bound(tl.cdiv(count, N)), step, num_stages=1):
        start = tl.cast(tile, tl.int64) * (N * D)
        if FP8:
            # Transposed in words of four keys, which lie in operand order.
            quads = tl.arange(0, N // 4)
            places = tile * N + quads // 4 * 16 + quads % 4 * 2
            words = to_e4m3_words(
                _scaled_rows(source, Order, places, channels, shift, gain, HEAD_DIM),
                _scaled_rows(source, Order, places + 1, channels, shift, gain, HEAD_DIM),
                _scaled_rows(source, Order, places + 8, channels, shift, gain, HEAD_DIM),
                _scaled_rows(source, Order, places + 9, channels, shift, gain, HEAD_DIM),
            )
            Words = (Out + start).to(tl.pointer_type(tl.uint32))
            tl.store(Words + channels[None, :] * (N // 4) + quads[:, None], words)
        else:
            rows = tl.arange(0, N)
            value = _load_rows(source, Order, tile * N + rows, channels, HEAD_DIM)
            narrow = (value.to(tl.float32) * gain).to(tl.float16)
            tl.store(Out + start + rows[:, None] * D + channels[None, :], narrow)


@triton.jit(do_not_specialize=[*_KV_SIZES, "tiles"])
def quantise_keys_and_values(
    Order: tl.tensor,
    Counts: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    heads: tl.int32,
    length: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int64,
    Partials: tl.tensor,
    KOut: tl.tensor,
    KScale: tl.tensor,
    VOut: tl.tensor,
    VAffine: tl.tensor,
    tiles: tl.int32,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    VALUE_PEAK: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    batch_head = (tl.program_id(0) // 2).to(tl.int64)
    batch, head = tl.program_id(0) // 2 // heads, tl.program_id(0) // 2 % heads
    count = length
    if Order is not None:
        count = tl.load(Counts + batch)
        Order += batch.to(tl.int64) * length
    Partials += (
        batch_head * 3 * CHUNKS * D + tl.arange(0, CHUNKS)[:, None] * D + tl.arange(0, D)[None, :]
    )
    if tl.program_id(0) % 2 == 0:
        _quantise_keys(
            (K + (batch * k_batch + head * k_head) * STRIDE_UNIT, k_row, count), Order,
            Partials, KOut + batch_head * tiles * (N * D), KScale + batch_head * tiles,
            HEAD_DIM, N, BOUNDED,
        )  # fmt: skip
    else:
        _quantise_values(
            (V + (batch * v_batch + head * v_head) * STRIDE_UNIT, v_row, count), Order,
            Partials, VOut + batch_head * tiles * (N * D), VAffine + batch_head * 2 * D,
            HEAD_DIM, N, VALUE_PEAK,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        *("heads", "length", "key_length", "keep_batch"),
        *("q_batch", "q_head", "q_row", "o_batch", "o_head", "o_row"),
    ]
)
def quantise_queries(
    Q: tl.tensor,
    QOut: tl.tensor,
    QScale: tl.tensor,
    log2_scale: tl.float32,
    heads: tl.int32,
    length: tl.int32,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int64,
    o_batch: tl.int64,
    o_head: tl.int64,
    o_row: tl.int64,
    Keep: tl.tensor,
    Order: tl.tensor,
    Counts: tl.tensor,
    key_length: tl.int32,
    keep_batch: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    """With a mask, the first column of programs lists the kept keys, which saves a launch."""
    batch_head = tl.program_id(0)
    batch, head = batch_head // heads, batch_head % heads
    column, columns = tl.program_id(1), tl.num_programs(1)
    if Keep is not None:
        if column == 0:
            if head == 0:
                Order += batch.to(tl.int64) * key_length
                _list_kept_keys(Keep + batch * keep_batch, Order, Counts + batch, key_length)
            return
        column, columns = column - 1, columns - 1
    channels = tl.arange(0, D)
    Q += (batch * q_batch + head * q_head) * STRIDE_UNIT
    rotation = _rotation(Q.dtype.element_ty)
    first, step = bound(column * ROWS), bound(columns * ROWS)
    for start in tl.range(first, bound(length), step, num_stages=3):
        rows = start + tl.arange(0, ROWS)
        present = rows < length
        rotated = _rotate(_load_rows((Q, q_row, length), None, rows, channels, HEAD_DIM), rotation)
        steps = _row_steps(rotated, QUERY_NORM_LIMIT, BOUNDED)
        quantised = to_int8(rotated * (tl.where(log2_scale < 0, 1.0, -1.0) / steps)[:, None])
        starts = (batch * o_batch + head * o_head + rows * o_row) * (2 * STRIDE_UNIT)
        tl.store(QOut + starts[:, None] + channels[None, :], quantised, present[:, None])
        tl.store(
            QScale + batch_head.to(tl.int64) * length + rows, steps * tl.abs(log2_scale), present
        )
