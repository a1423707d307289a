"""The second pass over k and v, which writes their tiles in the attention kernels' formats."""

import triton
import triton.language as tl

from attnsel.kernels.balance import balance_exponents, power_of_two
from attnsel.kernels.forward.channel_statistics import (
    CHUNKS,
    K_SQUARES,
    K_SUM,
    KV_SIZES,
    PLANES,
    Q_SQUARES,
    V_HIGHEST,
    V_LOWEST,
)
from attnsel.kernels.numerics import (
    STRIDE_UNIT,
    bound,
    to_e4m3_words,
    to_half,
    to_int8,
    to_int8_words,
)
from attnsel.kernels.rotation import KEY_NORM_LIMIT, WIDTH, rotate, rotation_matrix, row_steps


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
def _quantise_keys(
    source: tl.tuple,
    Order: tl.tensor,
    affine: tl.tuple,  # each channel's mean and gain, and what undoes the gains in a logit
    Out: tl.tensor,
    Scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    N: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    mean, gain, factor = affine
    D: tl.constexpr = mean.shape[0]
    channels, count = tl.arange(0, D), source[2]
    rotation = rotation_matrix(source[0].dtype.element_ty)
    first, step = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(bound(first), bound(tl.cdiv(count, N)), bound(step), num_stages=1):
        places = tile * N + tl.arange(0, N)
        key = _load_rows(source, Order, places, channels, HEAD_DIM)
        # Softmax ignores a shift of every key. Halving keeps float16 in range.
        centred = key.to(tl.float32) * (gain * 0.5)[None, :] - (mean * (gain * 0.5))[None, :]
        rotated = rotate(to_half(centred, key.dtype), rotation)
        steps = row_steps(rotated, KEY_NORM_LIMIT if BOUNDED else None)
        tile_step = tl.reduce(tl.where(places < count, steps, 0.0), 0, _maximum_or_nan)
        offsets = places.to(tl.int64)[:, None] * D + channels[None, :]
        tl.store(Out + offsets, to_int8(rotated * (1.0 / tile_step)))
        tl.store(Scale + tile, tile_step * (factor * (2 / WIDTH)))


@triton.jit
def _maximum_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _scale_and_shift(
    lowest: tl.tensor, highest: tl.tensor, dtype: tl.constexpr, PEAK: tl.constexpr
) -> tl.tuple:
    """Of each channel of V, from its range."""
    middle = 0.5 * lowest + 0.5 * highest
    if dtype == tl.int8:
        # Where zero is in the range it stays exact, so a sparse channel gains no bias.
        scale = tl.maximum((0.5 * highest - 0.5 * lowest) / PEAK, 1e-36)
        on_grid = tl.floor(middle / scale + 0.5) * scale
        shift = tl.where((lowest <= 0) & (highest >= 0), on_grid, middle)
    elif dtype == tl.float16:
        # A power of two, so that scaling rounds nothing.
        peak = tl.maximum(highest, -lowest)
        exponent = tl.maximum(peak / PEAK, 1e-36).to(tl.int32, bitcast=True) >> 23
        scale = ((exponent + 1) << 23).to(tl.float32, bitcast=True)
        shift = tl.zeros_like(scale)
    else:
        # Centre the channel only so far that no value grows, and so none loses precision.
        shift = tl.minimum(
            tl.maximum(middle, tl.minimum(2 * highest, 0.0)), tl.maximum(2 * lowest, 0.0)
        )
        scale = tl.maximum(tl.maximum(highest - shift, shift - lowest) / PEAK, 1e-36)
    return scale, shift


@triton.jit
def _scaled_rows(
    source: tl.tuple,
    Order: tl.tensor,
    places: tl.tensor,
    affine: tl.tuple,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    gain, shift = affine
    value = _load_rows(source, Order, places, tl.arange(0, gain.shape[0]), HEAD_DIM)
    return (value.to(tl.float32) - shift[None, :]) * gain[None, :]


@triton.jit
def _quantise_values(
    source: tl.tuple,
    Order: tl.tensor,
    affine: tl.tuple,
    Out: tl.tensor,
    Offsets: tl.tensor,
    HEAD_DIM: tl.constexpr,
    N: tl.constexpr,
) -> None:
    D: tl.constexpr = affine[0].shape[0]
    channels = tl.arange(0, D)
    first, step = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(bound(first), bound(tl.cdiv(source[2], N)), bound(step), num_stages=1):
        Tile = Out + tl.cast(tile, tl.int64) * (N * D)
        if Out.dtype.element_ty == tl.float16:
            rows = tl.arange(0, N)
            value = _scaled_rows(source, Order, tile * N + rows, affine, HEAD_DIM)
            tl.store(Tile + rows[:, None] * D + channels[None, :], value.to(tl.float16))
        else:
            # Transposed in words of four keys, which lie in operand order.
            quads = tl.arange(0, N // 4)
            places = tile * N + quads // 4 * 16 + quads % 4 * 2
            a = _scaled_rows(source, Order, places, affine, HEAD_DIM)
            b = _scaled_rows(source, Order, places + 1, affine, HEAD_DIM)
            c = _scaled_rows(source, Order, places + 8, affine, HEAD_DIM)
            d = _scaled_rows(source, Order, places + 9, affine, HEAD_DIM)
            if Out.dtype.element_ty == tl.int8:
                words, sums = to_int8_words(a, b, c, d)
                # The kernel multiplies by P - 128, so its sums start from these.
                tl.store(Offsets + tile * D + channels, 128 * tl.sum(sums, 0))
            else:
                words = to_e4m3_words(a, b, c, d)
            Words = Tile.to(tl.pointer_type(tl.uint32))
            tl.store(Words + channels[None, :] * (N // 4) + quads[:, None], words)


@triton.jit
def _gains(
    Partials: tl.tensor, mean: tl.tensor, to_mean: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tuple:
    """Those that balance Q and K, what undoes them, and the balanced |q| * |k|, squared.

    No gain is above one, so that nothing overflows.
    """
    D: tl.constexpr = mean.shape[0]
    query_squares = tl.sum(tl.load(Partials + Q_SQUARES * CHUNKS * D), 0)
    key_squares = tl.sum(tl.load(Partials + K_SQUARES * CHUNKS * D), 0) * to_mean
    variances = tl.maximum(key_squares - mean * mean, 0.0)
    exponents = balance_exponents(query_squares, variances, HEAD_DIM)
    least, most, squared = tl.min(exponents, 0), tl.max(exponents, 0), power_of_two(2 * exponents)
    norms = tl.sum(query_squares * squared, 0) * tl.sum(variances / squared, 0)
    factor = power_of_two(most - least)
    return power_of_two(exponents - most), power_of_two(least - exponents), factor, norms


@triton.jit(do_not_specialize=[*KV_SIZES, "tiles", "samples"])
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
    KAffine: tl.tensor,
    HeadCounts: tl.tensor,
    VOffsets: tl.tensor,
    norm_limit: tl.float32,  # of the balanced |q| * |k|, above which the head is not attended
    tiles: tl.int32,
    samples: tl.int32,  # the keys in K's sum, without a mask
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    VALUE_PEAK: tl.constexpr,
    BOUNDED: tl.constexpr,
    SORTED: tl.constexpr,  # each head has an order of its own
    SUMMARIES: tl.constexpr,  # K and V have a row for each whole tile, to go after those tiles
) -> None:
    """Programs take V and K in turns."""
    batch_head = (tl.program_id(0) // 2).to(tl.int64)
    batch, head = tl.program_id(0) // 2 // heads, tl.program_id(0) // 2 % heads
    count = length
    if Counts is not None:
        count = tl.load(Counts + batch)
        samples = tl.maximum(count, 1)
    if Order is not None:
        Order += (batch_head if SORTED else batch.to(tl.int64)) * length
    channels = tl.arange(0, D)
    Partials += (batch_head * PLANES * CHUNKS + tl.arange(0, CHUNKS)[:, None]) * D + channels
    to_mean = length.to(tl.float32) / samples
    key_mean = tl.sum(tl.load(Partials + K_SUM * CHUNKS * D), 0) * to_mean
    first_tile, rows = batch_head * tiles, count
    if SUMMARIES:
        first_tile, rows = first_tile + tl.cdiv(length, N), count // N
    if tl.program_id(0) % 2 == 1:
        query_gain, key_gain, factor, norms = _gains(Partials, key_mean, to_mean, HEAD_DIM)
        if tl.program_id(1) == 0:
            # A head that is sure to miss the budget gets no keys, and gives NaN for the check.
            is_hopeless = tl.sqrt(norms) > norm_limit
            tl.store(HeadCounts + batch_head, tl.where(is_hopeless, 0, count))
            Affine = KAffine + batch_head * 2 * D + channels
            tl.store(Affine, tl.where(is_hopeless, float("nan"), query_gain))
            tl.store(Affine + D, key_mean)
        _quantise_keys(
            (K + (batch * k_batch + head * k_head) * STRIDE_UNIT, k_row, rows), Order,
            (key_mean, key_gain, factor), KOut + first_tile * (N * D), KScale + first_tile,
            HEAD_DIM, N, BOUNDED,
        )  # fmt: skip
    else:
        lowest = tl.where(count > 0, tl.min(tl.load(Partials + V_LOWEST * CHUNKS * D), 0), 0.0)
        highest = tl.where(count > 0, tl.max(tl.load(Partials + V_HIGHEST * CHUNKS * D), 0), 0.0)
        scale, shift = _scale_and_shift(lowest, highest, VOut.dtype.element_ty, VALUE_PEAK)
        if tl.program_id(1) == 0:
            tl.store(VAffine + batch_head * 2 * D + channels, scale)
            # INT8 has no NaN, so a non-finite value reaches the output through the shift.
            tl.store(VAffine + batch_head * 2 * D + D + channels, shift + 0.0 * tl.sum(key_mean, 0))
        if VOffsets is not None:
            VOffsets += first_tile * D
        _quantise_values(
            (V + (batch * v_batch + head * v_head) * STRIDE_UNIT, v_row, rows), Order,
            (1.0 / scale, shift), VOut + first_tile * (N * D), VOffsets, HEAD_DIM, N,
        )  # fmt: skip
