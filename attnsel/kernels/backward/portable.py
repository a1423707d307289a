"""The portable backward's three launches, with the small kernels before and after the main one."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.backward.portable_kernel import (
    DK_GAIN,
    DP_GAIN,
    DP_SHIFT,
    FIXED_POINT,
    OFFSET,
    STEP,
    TURN,
    UNIT,
    VECTORS,
    bwd_kernel,
    largest_scale,
)
from attnsel.kernels.backward.saved import Saved, empty_gradients
from attnsel.kernels.backward.tile import (
    CHANNELS,
    TILE,
    locate,
    own_affine,
    own_lse,
    own_rows,
    quantised_rows,
    row_offsets,
    store_unrotated,
)
from attnsel.kernels.balance import balanced
from attnsel.kernels.forward.portable_weights import operand_order
from attnsel.kernels.forward.quantise import wide_strides
from attnsel.kernels.numerics import STRIDE_UNIT, to_int8
from attnsel.kernels.program import Recorder
from attnsel.kernels.rotation import row_steps
from attnsel.kernels.scheme import BACKWARD_TILE, Scheme
from attnsel.kernels.visible_tiles import for_keys


@triton.jit
def _store_columns(Columns: tl.tensor, x: tl.tensor) -> None:
    """An INT8 operand must be contiguous along the summed axis."""
    D: tl.constexpr = x.shape[1]
    rows = tl.arange(0, TILE)[None, :]
    offsets = (rows // TURN * D + tl.arange(0, D)[:, None]) * TURN + rows % TURN
    tl.store(Columns + offsets, operand_order(tl.trans(x)))


@triton.jit(
    do_not_specialize=[
        *("group", "heads", "length", "q_batch", "q_head", "q_row"),
        *("o_batch", "o_head", "o_row", "g_batch", "g_head", "g_row"),
    ]
)
def _prepare_queries(
    QRows: tl.tensor,  # int8 [B * H * blocks, TILE, D], written here like the next seven
    QColumns: tl.tensor,
    GRows: tl.tensor,  # the gradient times V's scales, for dP
    GColumns: tl.tensor,  # the rotated gradient, for dV
    Vectors: tl.tensor,  # [B * H * turns, VECTORS, TURN]
    DQSums: tl.tensor,
    NonFinite: tl.tensor,  # [B * Hkv]: zero, or NaN
    DQSteps: tl.tensor,
    Lse: tl.tensor,
    Q: tl.tensor,
    Out: tl.tensor,
    Gradient: tl.tensor,
    VAffine: tl.tensor,
    KAffine: tl.tensor,
    group: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    o_batch: tl.int64, o_head: tl.int64, o_row: tl.int64,
    g_batch: tl.int64, g_head: tl.int64, g_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, rows = locate(heads, length)
    batch_head = batch * heads + head
    query = own_rows(Q, (q_batch, q_head, q_row), heads, length, HEAD_DIM, D)
    query = balanced(query, own_affine(KAffine, batch_head, group, D))
    gradient = own_rows(Gradient, (g_batch, g_head, g_row), heads, length, HEAD_DIM, D)
    place = tl.program_id(0).to(tl.int64)
    start, offsets = place * (TILE * D), row_offsets(D)

    query, query_step = quantised_rows(query)
    tl.store(QRows + start + offsets, query)
    _store_columns(QColumns + start, query)
    rotated, gradient_step = quantised_rows(gradient)
    _store_columns(GColumns + start, rotated)
    tl.store(DQSums + start + offsets, 0)

    # dS = P (dP - delta) is a small difference, so delta comes from the same integers as dP.
    VAffine = own_affine(VAffine, batch_head, group, D) + tl.arange(0, D)[None, :]
    value_scale, value_shift = tl.load(VAffine), tl.load(VAffine + D)
    scaled = gradient.to(tl.float32) * value_scale
    dp_step = row_steps(scaled, None)
    levels = to_int8(scaled * (1.0 / dp_step)[:, None])
    tl.store(GRows + start + offsets, levels)
    output = own_rows(Out, (o_batch, o_head, o_row), heads, length, HEAD_DIM, D)
    centred = output.to(tl.float32) - value_shift
    delta = tl.sum(levels.to(tl.float32) * centred / value_scale, 1)

    Lse += batch_head.to(tl.int64) * length
    lse, index = own_lse(Lse, rows, length), tl.arange(0, TILE)
    Vectors += place * (VECTORS * TILE) + index // TURN * (VECTORS * TURN) + index % TURN
    tl.store(Vectors + STEP * TURN, query_step)
    tl.store(Vectors + OFFSET * TURN, tl.log2(gradient_step) - lse)  # the weights of dV
    tl.store(Vectors + DP_GAIN * TURN, (1.0 / gradient_step) * UNIT)  # from those to dS in float16
    tl.store(Vectors + DP_SHIFT * TURN, -delta * UNIT / gradient_step)
    tl.store(Vectors + DK_GAIN * TURN, query_step * dp_step / UNIT)  # from that to dK's weights
    # INT8 has no NaN, so it reaches the gradients from here.
    non_finite = 0.0 * (delta + query_step + dp_step)
    tl.store(NonFinite + batch_head // group + 0 * rows, non_finite, non_finite != 0)
    tl.store(DQSteps + place * TILE + index, dp_step / (UNIT * UNIT) + non_finite)


@triton.jit(do_not_specialize=["tiles", "group", "heads", "length", "d_batch", "d_head", "d_row"])
def _finish_dq(
    DQSums: tl.tensor,
    DQSteps: tl.tensor,
    DQ: tl.tensor,
    scale: tl.float32,
    KScale: tl.tensor,
    Counts: tl.tensor,
    tiles: tl.int32,
    KAffine: tl.tensor,
    group: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    d_batch: tl.int64, d_head: tl.int64, d_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, rows = locate(heads, length)
    kv_batch_head, place = (batch * heads + head) // group, tl.program_id(0).to(tl.int64)
    row, sums = tl.arange(0, TILE)[:, None], ()
    DQSums += place * (TILE * D) + row // 8 * (8 * D) + row % 8 * 4
    for part in tl.static_range(D // CHANNELS):
        channel = tl.arange(0, CHANNELS)[None, :] + part * CHANNELS
        offsets = channel // (D // 2) * (4 * D) + channel % 2 * (2 * D)
        offsets += channel % (D // 2) // 8 * 32 + channel % 8 // 2
        sums += (tl.load(DQSums + offsets).to(tl.float32),)  # type: ignore[assignment]
    scale *= largest_scale(KScale + kv_batch_head * tiles, tl.load(Counts + kv_batch_head), N)
    factor = tl.load(DQSteps + place * TILE + row) * scale
    if DQSums.dtype.element_ty == tl.int64:
        factor /= FIXED_POINT
    DQ += (batch * d_batch + head * d_head + rows * d_row) * STRIDE_UNIT
    Gains = own_affine(KAffine, batch * heads + head, group, D)
    store_unrotated(DQ, rows < length, sums, factor, Gains, 1, HEAD_DIM)


def _widen(wide: torch.Tensor, integers: torch.Tensor) -> None:
    wide.copy_(integers).mul_(UNIT.value)


def backward(
    program: Recorder,
    saved: Saved,
    gradient: torch.Tensor,
    causal: bool,
    scale: float,
    *,
    formats: Scheme,
    fp16_accumulation: bool,
    deterministic: bool,
) -> list[torch.Tensor]:
    keys, query, output = saved.operands, saved.operands.query, saved.output
    batch, heads, length, head_dim = query.shape
    dim, group = keys.key.shape[1], heads // keys.kv_heads
    blocks = -(-length // BACKWARD_TILE)
    grid, rows = (batch * heads * blocks,), batch * heads * blocks * BACKWARD_TILE
    dims = {"HEAD_DIM": head_dim, "D": dim}

    operands = [program.empty(torch.int8, rows, dim) for _ in range(4)]
    vectors, steps = (program.empty(torch.float32, n * rows) for n in (VECTORS.value, 1))
    sums = program.empty(torch.int64 if deterministic else torch.float32, rows, dim)
    non_finite = program.empty(torch.float32, batch * keys.kv_heads)
    program.call(torch.Tensor.zero_, non_finite)
    program.launch(
        _prepare_queries, grid,
        *operands, vectors, sums, non_finite, steps, saved.lse, query, output, gradient,
        keys.value_affine, keys.key_affine, group, heads, length,
        *wide_strides(query), *wide_strides(output), *wide_strides(gradient), **dims, num_warps=8,
    )  # fmt: skip
    wide_key = program.empty(torch.float16, *keys.key.shape)
    program.call(_widen, wide_key, keys.key)
    lists = for_keys(program, saved.mask, keys.key_length, (TURN.value, formats.keys_per_tile))
    dq, dk, dv = empty_gradients(program, saved)
    program.launch(
        bwd_kernel, (batch * keys.kv_heads * keys.tiles,),
        *operands, vectors, sums, non_finite, keys.key, wide_key, keys.key_scale, keys.key_affine,
        saved.value, keys.value_affine, keys.key_counts, keys.statistics.order, saved.mask, lists,
        dk, dv, scale, keys.log2_scale, group, keys.kv_heads, length,
        keys.key_length, keys.tiles, *wide_strides(saved.value), *wide_strides(dk),
        **dims, N=formats.keys_per_tile, CAUSAL=causal, FP16_ACCUMULATION=fp16_accumulation,
        num_warps=formats.keys_per_tile // 16, num_stages=3, enable_fp_fusion=False,
    )  # fmt: skip
    program.launch(
        _finish_dq, grid,
        sums, steps, dq, scale, keys.key_scale, keys.key_counts, keys.tiles, keys.key_affine,
        group, heads, length, *wide_strides(dq), **dims, N=formats.keys_per_tile,
    )  # fmt: skip
    return [dq, dk, dv]
