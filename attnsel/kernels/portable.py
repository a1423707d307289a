"""INT8 attention in plain Triton, for sm80 and later."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.direct_launch import launch
from attnsel.kernels.numerics import (
    MASKED_NEG_LOGIT,
    MAX_LOG2_SUM,
    STEEPEST_SLOPE,
    bound,
    operand_order,
    to_e4m3,
    to_half,
)
from attnsel.kernels.quantise import Operands, wide_strides
from attnsel.kernels.scheme import Scheme


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def tiling(capability: tuple[int, int], dim: int) -> Tiling:
    """Fixed for each GPU and padded head dim, so that no length ever retunes."""
    if dim == 256:
        return Tiling(64, 64, 4, 2 if capability[0] in (9, 10) else 1)
    if capability[0] in (9, 10):
        return Tiling(64, 128, 4, 2)
    return Tiling(128, 64, 8 if dim == 128 else 4, 3)


@triton.jit
def _attend_tiles(
    state: tl.tuple,
    query: tl.tensor,
    query_scale: tl.tensor,
    K: tl.tensor,
    KScale: tl.tensor,
    V: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    visible: tl.tensor,  # how many keys each row sees
    MASKED: tl.constexpr,
    N: tl.constexpr,
    LOG2_PEAK: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> tl.tuple:
    """Online softmax. The sums are relative to `row_max`, which follows each tile's best key."""
    acc, row_sum, row_max = state
    D: tl.constexpr = query.shape[1]
    places, channels = tl.arange(0, N), tl.arange(0, D)
    row_major = places[:, None] * D + channels[None, :]
    for tile in range(bound(first), bound(last)):
        start = tl.cast(tile, tl.int64) * (N * D)
        neg_logits = tl.dot(query, tl.trans(tl.load(K + start + row_major)))  # [rows, N]
        if MASKED:
            seen = (tile * N + places)[None, :] < visible[:, None]
            neg_logits = tl.where(seen, neg_logits, MASKED_NEG_LOGIT)
        lowest = tl.min(neg_logits, 1).to(tl.float32)
        scale = query_scale * tl.load(KScale + tile)
        slope = tl.minimum(scale, STEEPEST_SLOPE)
        offset = lowest * slope + LOG2_PEAK
        weights = tl.exp2(tl.fma(neg_logits.to(tl.float32), -slope[:, None], offset[:, None]))
        tile_max = -lowest * scale
        if MASKED:
            weights = tl.where(seen, weights, 0.0)
            tile_max = tl.where(tile * N < visible, tile_max, float("-inf"))

        room = MAX_LOG2_SUM - tl.log2(tl.maximum(row_sum, 1.0))
        rescale = tl.exp2(tl.minimum(row_max - tile_max, room))
        row_max = tl.maximum(tile_max, row_max - room)
        row_sum = tl.fma(row_sum, rescale, tl.sum(weights, 1))

        if V.dtype.element_ty == tl.float16:
            narrow = weights.to(tl.float16)
            value = tl.load(V + start + row_major)
        else:
            narrow = to_e4m3(operand_order(weights))
            value = tl.trans(tl.load(V + start + channels[:, None] * N + places[None, :]))
        if FP16_ACCUMULATION:
            part = tl.dot(narrow, value, out_dtype=tl.float16).to(tl.float32)
            acc = tl.fma(acc, rescale[:, None], part)
        elif V.dtype.element_ty == tl.float16:
            acc = tl.dot(narrow, value, acc * rescale[:, None])
        else:
            # FP8 tensor cores keep too few bits for a long sum, so each tile starts from zero.
            acc = tl.fma(acc, rescale[:, None], tl.dot(narrow, value))
    return acc, row_sum, row_max


@triton.jit(
    do_not_specialize=[
        *("heads", "kv_heads", "query_length", "key_length", "tiles"),
        *("q_batch", "q_head", "q_row", "o_batch", "o_head", "o_row"),
    ]
)
def _fwd_kernel(
    Q: tl.tensor,
    QScale: tl.tensor,
    K: tl.tensor,
    KScale: tl.tensor,
    V: tl.tensor,
    VAffine: tl.tensor,
    Counts: tl.tensor,
    kv_heads: tl.int32,
    key_length: tl.int32,
    tiles: tl.int32,
    Out: tl.tensor,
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
    CAUSAL: tl.constexpr,
    LOG2_PEAK: tl.constexpr,
    FP16_ACCUMULATION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(query_length, ROWS)
    batch_head = tl.program_id(0) // blocks
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * ROWS  # longest causal rows first
    batch, head = batch_head // heads, batch_head % heads
    kv_batch_head = (batch * kv_heads + head // (heads // kv_heads)).to(tl.int64)
    rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, D)
    present = rows < query_length

    starts = (batch * q_batch + head * q_head + rows * q_row) * 16
    query = tl.load(Q + starts[:, None] + channels[None, :], present[:, None], other=0)
    query_scale = tl.load(
        QScale + batch_head.to(tl.int64) * query_length + rows, present, other=0.0
    )
    count = key_length if Counts is None else tl.load(Counts + batch)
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
    zeros = tl.zeros([ROWS], tl.float32)
    state = (tl.zeros([ROWS, D], tl.float32), zeros, zeros - float("inf"))
    state = _attend_tiles(
        state, query, query_scale, K, KScale, V, 0, whole, visible,
        False, N, LOG2_PEAK, FP16_ACCUMULATION,
    )  # fmt: skip
    acc, row_sum, _ = _attend_tiles(
        state, query, query_scale, K, KScale, V, whole, needed, visible,
        True, N, LOG2_PEAK, FP16_ACCUMULATION,
    )  # fmt: skip

    # A row with no key gives zeros, and a non-finite query gives NaN.
    inverse = 1.0 / tl.where(row_sum == 0, 1.0, row_sum) + 0.0 * query_scale
    VAffine += kv_batch_head * 2 * D + channels
    result = acc * inverse[:, None] * tl.load(VAffine)[None, :] + tl.load(VAffine + D)[None, :]
    starts = (batch * o_batch + head * o_head + rows * o_row) * 8
    tl.store(
        Out + starts[:, None] + channels[None, :],
        to_half(result, Out.dtype.element_ty),
        present[:, None] & (channels < HEAD_DIM)[None, :],
    )


def attend(
    operands: Operands, output: torch.Tensor, causal: bool, formats: Scheme, shape: Tiling
) -> None:
    batch, heads, query_length, head_dim = output.shape
    *stored, types = operands
    strides = (*wide_strides(operands.query), *wide_strides(output))
    launch(
        _fwd_kernel,
        (batch * heads * -(-query_length // shape.rows), 1),
        types,
        (*stored, output, heads, query_length, *strides),
        (head_dim, operands.key.shape[1], shape.rows, formats.keys_per_tile, causal,
         math.log2(formats.weight_peak), formats.fp16_accumulation),
        fuse=False,  # a tile's best score must round the same way at each use
        num_warps=shape.warps,
        num_stages=shape.stages,
    )  # fmt: skip
