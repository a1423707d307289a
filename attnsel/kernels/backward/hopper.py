"""The Hopper backward's three launches, with the small kernels before and after the main one."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.backward.hopper_kernel import N, bwd_kernel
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
from attnsel.kernels.forward.quantise import wide_strides
from attnsel.kernels.hopper_ring import descriptor
from attnsel.kernels.numerics import STRIDE_UNIT
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import BACKWARD_TILE, LOG2_E
from attnsel.kernels.visible_tiles import for_keys


@triton.jit(
    do_not_specialize=[
        *("group", "heads", "length", "q_batch", "q_head", "q_row"),
        *("o_batch", "o_head", "o_row", "g_batch", "g_head", "g_row"),
    ]
)
def _prepare_queries(
    QInt8: tl.tensor,  # [B * H * blocks * TILE, D], written here like the next four
    QBlocks: tl.tensor,
    GBlocks: tl.tensor,
    Vectors: tl.tensor,  # [B * H * blocks, 4, TILE]: the query's step, minus lse, and delta
    DQSums: tl.tensor,
    Lse: tl.tensor,
    Q: tl.tensor,
    Out: tl.tensor,
    Gradient: tl.tensor,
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
    query = own_rows(Q, (q_batch, q_head, q_row), heads, length, HEAD_DIM, D)
    gradient = own_rows(Gradient, (g_batch, g_head, g_row), heads, length, HEAD_DIM, D)
    output = own_rows(Out, (o_batch, o_head, o_row), heads, length, HEAD_DIM, D)
    Lse += (batch * heads + head).to(tl.int64) * length
    lse = own_lse(Lse, rows, length)

    place = tl.program_id(0).to(tl.int64)
    offsets = place * (TILE * D) + row_offsets(D)
    Gains = own_affine(KAffine, batch * heads + head, group, D)
    narrow, steps = quantised_rows(balanced(query, Gains))
    tl.store(QInt8 + offsets, narrow)
    tl.store(QBlocks + offsets, query)
    tl.store(GBlocks + offsets, gradient)
    tl.store(DQSums + offsets, 0.0)
    delta = tl.sum(gradient.to(tl.float32) * output.to(tl.float32), 1)
    Vectors += place * (4 * TILE) + tl.arange(0, TILE)
    tl.store(Vectors, steps)
    tl.store(Vectors + TILE, 0.0 * delta - lse)  # so that what is not finite reaches dV too
    tl.store(Vectors + 2 * TILE, delta)


@triton.jit(do_not_specialize=["group", "heads", "length", "d_batch", "d_head", "d_row"])
def _finish_dq(
    DQSums: tl.tensor,
    DQ: tl.tensor,
    scale: tl.float32,
    KAffine: tl.tensor,
    group: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    d_batch: tl.int64, d_head: tl.int64, d_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, rows = locate(heads, length)
    DQSums += tl.program_id(0).to(tl.int64) * (TILE * D) + tl.arange(0, TILE * CHANNELS)
    sums = ()
    for part in tl.static_range(D // CHANNELS):
        # From [eight channels, warp, row, pair of channels, lower eight rows, channel].
        by_thread = tl.load(DQSums + part * TILE * CHANNELS).reshape(CHANNELS // 8, 4, 8, 4, 2, 2)
        sums += (by_thread.permute(1, 4, 2, 0, 3, 5).reshape(TILE, CHANNELS),)  # type: ignore[assignment]
    DQ += (batch * d_batch + head * d_head + rows * d_row) * STRIDE_UNIT
    Gains = own_affine(KAffine, batch * heads + head, group, D)
    store_unrotated(DQ, rows < length, sums, scale, Gains, 1, HEAD_DIM)


def backward(
    program: Recorder, saved: Saved, gradient: torch.Tensor, causal: bool, scale: float
) -> list[torch.Tensor]:
    keys, query, output, value = saved.operands, saved.operands.query, saved.output, saved.value
    batch, heads, length, head_dim = query.shape
    _, kv_heads, key_length, _ = value.shape
    dim, blocks, tiles = keys.key.shape[1], -(-length // BACKWARD_TILE), -(-key_length // N.value)
    grid, rows = (batch * heads * blocks,), batch * heads * blocks * BACKWARD_TILE
    gains = (keys.key_affine, heads // kv_heads)

    matrices = [program.empty(each, rows, dim) for each in (torch.int8, *[query.dtype] * 2)]
    vectors = program.empty(torch.float32, 4 * rows)
    sums = program.empty(torch.float32, rows * dim // 32, 32)
    program.launch(
        _prepare_queries, grid,
        *matrices, vectors, sums, saved.lse, query, output, gradient, *gains, heads, length,
        *wide_strides(query), *wide_strides(output), *wide_strides(gradient),
        HEAD_DIM=head_dim, D=dim,
    )  # fmt: skip
    lists = for_keys(program, saved.mask, key_length, (BACKWARD_TILE, N.value))
    dq, dk, dv = empty_gradients(program, saved)
    program.launch(
        bwd_kernel, (batch * kv_heads * tiles,),
        *(descriptor(each, BACKWARD_TILE) for each in matrices),
        descriptor(vectors, 4 * BACKWARD_TILE), descriptor(sums, 2 * dim),
        keys.key, keys.key_scale, keys.statistics.order, keys.statistics.counts, saved.mask, lists,
        value, dk, dv, scale, scale * LOG2_E, heads // kv_heads, kv_heads, length, key_length,
        tiles, *wide_strides(value), *wide_strides(dk),
        HEAD_DIM=head_dim, CAUSAL=causal, num_warps=4, maxnreg=168,
    )  # fmt: skip
    arguments = (sums, dq, scale, *gains, heads, length, *wide_strides(dq))
    program.launch(_finish_dq, grid, *arguments, HEAD_DIM=head_dim, D=dim)
    return [dq, dk, dv]
