"""INT8 attention in plain Triton, for sm80 and later."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.balance import balanced
from attnsel.kernels.forward.portable_weights import LOG2_INT8_STEP, narrow_weights
from attnsel.kernels.forward.quantise import Operands, wide_strides
from attnsel.kernels.forward.tile_lists import HEADER, TileLists, list_of, log2_weight, masks_of
from attnsel.kernels.masking import EDGES, FAINTEST, log2_bias, own_part, sees_in_tile, with_bias
from attnsel.kernels.numerics import (
    FLOAT_BIAS,
    FLOAT_BIAS_BITS,
    MAX_LOG2_SUM,
    STEEPEST_SLOPE,
    STRIDE_UNIT,
    TRITON,
    biased_dot,
    bound,
    rough_log2,
    to_half,
    to_int8,
)
from attnsel.kernels.program import Recorder
from attnsel.kernels.rotation import rotate, rotation_matrix, row_steps
from attnsel.kernels.scheme import Scheme, ValueFormat


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    channels: int = 64
    """Of each P.V product. Narrow ones need fewer registers."""
    halves: bool = False
    """Q.K is two products of half a tile each, which have no more columns than rows."""


def tiling(has_wgmma: bool, dim: int, values: ValueFormat) -> Tiling:
    """Fixed for each kind of GPU and padded head dim, so that no length ever retunes."""
    # With 128 keys to a tile, a sink rounds too many of a small head's INT8 weights to zero.
    few_keys = dim == 256 or (dim == 64 and values == "int8")
    if has_wgmma:
        return Tiling(64, 64 if few_keys else 128, 4, 2)
    if dim == 256:
        return Tiling(128, 64, 8, 2)
    if few_keys or values == "float16":
        return Tiling(128, 64, 8 if dim == 128 else 4, 3)
    if TRITON < (3, 4):  # it needs twice the instructions for halves
        return Tiling(128, 128, 8, 3)
    # Two such blocks fit a GeForce multiprocessor. One multiplies while the other is in softmax.
    return Tiling(64, 128, 4, 2, channels=32, halves=True)


@triton.jit
def _neg_logits(
    query: tl.tensor, Tile: tl.tensor, N: tl.constexpr, HALVES: tl.constexpr
) -> tl.tensor:
    """Biased, [rows, N]."""
    D: tl.constexpr = query.shape[1]
    Tile = Tile + tl.arange(0, N // 2 if HALVES else N)[:, None] * D + tl.arange(0, D)[None, :]
    logits = biased_dot(query, tl.trans(tl.load(Tile)))
    if HALVES:
        others = biased_dot(query, tl.trans(tl.load(Tile + N // 2 * D)))
        logits = tl.join(logits, others).permute(0, 2, 1).reshape(query.shape[0], N)
    return logits


@triton.jit
def _add_values(
    acc: tl.tensor,
    rescale: tl.tensor,
    weights: tl.tensor,
    V: tl.tensor,
    VOffsets: tl.tensor,
    tile: tl.tensor,
    PART: tl.constexpr,
    D: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> tl.tensor:
    """`acc` times `rescale`, plus one tile's P.V for the channels that `acc` holds."""
    N: tl.constexpr = weights.shape[1]
    places, channels = tl.arange(0, N), tl.arange(0, acc.shape[1]) + PART * acc.shape[1]
    V += tl.cast(tile, tl.int64) * (N * D)
    if V.dtype.element_ty == tl.float16:
        value = tl.load(V + places[:, None] * D + channels[None, :])
    else:
        value = tl.trans(tl.load(V + channels[:, None] * N + places[None, :]))
    if V.dtype.element_ty == tl.int8:
        start = tl.load(VOffsets + tile * D + channels)[None, :] + tl.zeros(acc.shape, tl.int32)
        acc = tl.fma(acc, rescale, tl.dot(weights, value, start, out_dtype=tl.int32).to(tl.float32))
    elif FP16_ACCUMULATION:
        acc = tl.fma(acc, rescale, tl.dot(weights, value, out_dtype=tl.float16).to(tl.float32))
    elif V.dtype.element_ty == tl.float16:
        acc = tl.dot(weights, value, acc * rescale)
    else:
        # FP8 tensor cores keep too few bits for a long sum, so each tile starts from zero.
        acc = tl.fma(acc, rescale, tl.dot(weights, value))
    return acc


@triton.jit
def _attend_tiles(
    state: tl.tuple,
    query: tl.tensor,
    query_scale: tl.tensor,
    K: tl.tensor,
    KScale: tl.tensor,
    V: tl.tensor,
    VOffsets: tl.tensor,
    listing: tl.tuple,  # the tiles to run, their masks and the key length; or None for all
    first: tl.tensor,
    last: tl.tensor,
    visible: tl.tensor,  # how many keys each row sees
    MASKED: tl.constexpr,
    N: tl.constexpr,
    HALVES: tl.constexpr,
    LOG2_PEAK: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> tl.tuple:
    """Online softmax. The sums are relative to `row_max`, which follows each tile's best key."""
    accs, row_sum, row_max = state
    D: tl.constexpr = query.shape[1]
    places = tl.arange(0, N)
    HIDES: tl.constexpr = MASKED and (
        True if listing is None else listing[1].dtype.element_ty != tl.float32
    )
    # The few masked tiles are not worth the code of a pipeline, which is slow to compile.
    for index in tl.range(bound(first), bound(last), num_stages=1 if MASKED else None):
        tile = index if listing is None else tl.load(listing[0] + index)
        neg_logits = _neg_logits(query, K + tl.cast(tile, tl.int64) * (N * D), N, HALVES)
        keys = (tile * N + places)[None, :]
        if MASKED:
            if listing is None:
                seen = keys < visible[:, None]
                weight = tl.where(tile * N < visible, 0.0, FAINTEST)
            elif listing[1].dtype.element_ty == tl.int8:
                seen = tl.load(listing[1] + (index - first) * N + places)[None, :] != 0
                weight = log2_weight(tile, listing[2], N)
            elif listing[1].dtype.element_ty == tl.int32:
                seen, weight = sees_in_tile(listing[1], tile * N, places[None, :])
            else:
                neg_logits, scale, weight = with_bias(
                    neg_logits.to(tl.float32, bitcast=True) - FLOAT_BIAS,
                    query_scale * tl.load(KScale + tile), log2_bias(listing[1], keys, listing[2]),
                )  # fmt: skip
        if HIDES:
            neg_logits = tl.where(seen, neg_logits, FLOAT_BIAS_BITS + 0x3FFFFF)
        lowest = tl.min(neg_logits, 1).to(tl.float32, bitcast=True)
        if HIDES or not MASKED:
            scale = query_scale * tl.fma(lowest, 0.0, tl.load(KScale + tile))
        slope = tl.minimum(scale, STEEPEST_SLOPE)
        offset = tl.fma(lowest, slope, LOG2_PEAK)
        biased = neg_logits.to(tl.float32, bitcast=True)
        weights = tl.exp2(tl.fma(biased, -slope[:, None], offset[:, None]))
        tile_max = (FLOAT_BIAS - lowest) * scale
        if HIDES:
            weights = tl.where(seen, weights, 0.0)
        if MASKED:
            tile_max += weight

        room = MAX_LOG2_SUM - rough_log2(row_sum)
        # A non-finite query or key has a scale of NaN, which reaches the output from here.
        rescale = tl.exp2(tl.minimum(row_max - tile_max, room, propagate_nan=tl.PropagateNan.ALL))
        row_max = tl.maximum(tile_max, row_max - room)
        weights, tile_sum = narrow_weights(weights, V.dtype.element_ty)
        row_sum = tl.fma(row_sum, rescale, tile_sum)
        added = ()
        for part in tl.static_range(len(accs)):
            added += (  # type: ignore[assignment]
                _add_values(
                    accs[part], rescale[:, None], weights, V, VOffsets, tile,
                    part, D, FP16_ACCUMULATION,
                ),
            )  # fmt: skip
        accs = added
    return accs, row_sum, row_max


@triton.jit
def _store_channels(
    Rows: tl.tensor,
    present: tl.tensor,
    average: tl.tensor,
    has_keys: tl.tensor,
    VAffine: tl.tensor,
    PART: tl.constexpr,
    D: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    channels = tl.arange(0, average.shape[1]) + PART * average.shape[1]
    scale, shift = tl.load(VAffine + channels), tl.load(VAffine + D + channels)
    tl.store(
        Rows[:, None] + channels[None, :],
        to_half(average * scale[None, :] + shift[None, :] * has_keys, Rows.dtype.element_ty),
        present[:, None] & (channels < HEAD_DIM)[None, :],
    )


@triton.jit(
    do_not_specialize=[
        *("heads", "kv_heads", "query_length", "key_length", "tiles"),
        *("q_batch", "q_head", "q_row", "o_batch", "o_head", "o_row"),
    ]
)
def _fwd_kernel(
    Q: tl.tensor,
    log2_scale: tl.float32,
    K: tl.tensor,
    KScale: tl.tensor,
    V: tl.tensor,
    VAffine: tl.tensor,
    KAffine: tl.tensor,
    Counts: tl.tensor,
    kv_heads: tl.int32,
    key_length: tl.int32,
    tiles: tl.int32,
    VOffsets: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Lists: tl.tensor,  # this and the next two are a `TileLists`, or None
    Seen: tl.tensor,
    QueryOrder: tl.tensor,
    heads: tl.int32,
    query_length: tl.int32,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int64,
    o_batch: tl.int64,
    o_head: tl.int64,
    o_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    CHANNELS: tl.constexpr,
    HALVES: tl.constexpr,
    CAUSAL: tl.constexpr,
    LOG2_PEAK: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(query_length, ROWS)
    if Lists is None:
        batch_head = tl.program_id(0) // blocks
        first_row = (blocks - 1 - tl.program_id(0) % blocks) * ROWS  # longest causal rows first
    else:
        List = list_of(Lists, tl.program_id(0), tiles)
        batch_head, first_row = tl.load(List) // blocks, tl.load(List) % blocks * ROWS
    batch, head = batch_head // heads, batch_head % heads
    kv_batch_head = (batch * kv_heads + head // (heads // kv_heads)).to(tl.int64)
    rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, D)
    present = rows < query_length
    if QueryOrder is not None:
        rows = tl.load(QueryOrder + batch_head.to(tl.int64) * query_length + rows, present, other=0)

    starts = (batch * q_batch + head * q_head + rows * q_row) * STRIDE_UNIT
    is_there = present[:, None] & (channels < HEAD_DIM)[None, :]
    query = tl.load(Q + starts[:, None] + channels[None, :], is_there, other=0.0)
    query = balanced(query, KAffine + kv_batch_head * 2 * D)
    query = rotate(query, rotation_matrix(Q.dtype.element_ty))
    steps = row_steps(query, None)
    query = to_int8(query * (tl.where(log2_scale < 0, 1.0, -1.0) / steps)[:, None])
    query_scale = steps * tl.abs(log2_scale)
    count = tl.load(Counts + kv_batch_head)
    if CAUSAL:
        visible = tl.minimum(rows + 1, count)
        whole = tl.minimum(first_row + 1, count) // N
        needed = tl.cdiv(tl.minimum(first_row + ROWS, count), N)
    else:
        visible = tl.full([ROWS], 0, tl.int32) + count
        whole, needed = count // N, tl.cdiv(count, N)

    K += kv_batch_head * tiles * (N * D)
    V += kv_batch_head * tiles * (N * D)
    KScale += kv_batch_head * tiles
    if VOffsets is not None:
        VOffsets += kv_batch_head * tiles * D
    # Triton deals the rows out to the warps only if a product has no more columns than rows.
    accs = ()
    for _ in tl.static_range(D // CHANNELS):
        accs += (tl.zeros([ROWS, CHANNELS], tl.float32),)  # type: ignore[assignment]
    zeros = tl.zeros([ROWS], tl.float32)
    listing = None  # Triton 3.3 takes no None in a tuple
    if Lists is not None:
        whole, needed = tl.load(List + 1), tl.load(List + 2)
        if QueryOrder is not None:
            Masks = masks_of(Seen, tl.program_id(0), tiles, key_length, N)
        else:
            Masks = own_part(Seen, batch, query_length, key_length)
            if Seen.dtype.element_ty == tl.int32:
                Masks += tl.minimum(rows, query_length - 1) * EDGES
        listing = (List + HEADER, Masks, key_length)
    state = _attend_tiles(
        (accs, zeros, zeros - float("inf")), query, query_scale, K, KScale, V, VOffsets,
        listing, 0, whole, visible, False, N, HALVES, LOG2_PEAK, FP16_ACCUMULATION,
    )  # fmt: skip
    accs, row_sum, row_max = _attend_tiles(
        state, query, query_scale, K, KScale, V, VOffsets,
        listing, whole, needed, visible, True, N, HALVES, LOG2_PEAK, FP16_ACCUMULATION,
    )  # fmt: skip

    if Lse is not None:
        Lse += batch_head.to(tl.int64) * query_length + rows
        tl.store(Lse, row_max + tl.log2(row_sum), present)
    # A row with no key gives zeros, and a non-finite query gives NaN.
    inverse = (1.0 / tl.where(row_sum == 0, 1.0, row_sum) + 0.0 * query_scale)[:, None]
    has_keys = 1.0 if Lists is None else (row_sum != 0).to(tl.float32)[:, None]
    VAffine += kv_batch_head * 2 * D
    Out += (batch * o_batch + head * o_head + rows * o_row) * STRIDE_UNIT
    for part in tl.static_range(D // CHANNELS):
        _store_channels(Out, present, accs[part] * inverse, has_keys, VAffine, part, D, HEAD_DIM)


def attend(
    program: Recorder,
    operands: Operands,
    output: torch.Tensor,
    lse: torch.Tensor | None,
    causal: bool,
    lists: TileLists | None,
    *,
    formats: Scheme,
    shape: Tiling,
) -> None:
    batch, heads, query_length, head_dim = output.shape
    log2_peak = math.log2(formats.weight_peak) + LOG2_INT8_STEP * (formats.values == "int8")
    program.launch(
        _fwd_kernel,
        (batch * heads * -(-query_length // shape.rows),),
        *operands[:-1], output, lse, *(lists or [None] * 3), heads, query_length,
        *wide_strides(operands.query), *wide_strides(output),
        HEAD_DIM=head_dim, D=operands.key.shape[1], ROWS=shape.rows, N=formats.keys_per_tile,
        CHANNELS=shape.channels, HALVES=shape.halves, CAUSAL=causal, LOG2_PEAK=log2_peak,
        FP16_ACCUMULATION=formats.fp16_accumulation,
        num_warps=shape.warps, num_stages=shape.stages,
        enable_fp_fusion=False,  # a tile's best score must round the same way at each use
    )  # fmt: skip
