"""The portable backward's launches. All its products are INT8, and it needs no atomics."""

from __future__ import annotations

import functools

import torch

from attnsel.kernels.backward.portable_dkv import bwd_kernel_dkv
from attnsel.kernels.backward.portable_dq import bwd_kernel_dq
from attnsel.kernels.backward.saved import Saved, empty_gradients
from attnsel.kernels.forward.quantise import quantise, wide_strides
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import BACKWARD_TILE as TILE
from attnsel.kernels.scheme import Scheme, queries_per_turn


def _write_columns(columns: torch.Tensor, rows: torch.Tensor) -> None:
    """As `store_operand` writes them, for turns of TILE."""
    tiles = rows.view(-1, TILE // 16, 2, 4, 2, rows.shape[1]).permute(0, 5, 1, 3, 2, 4)
    columns.view(tiles.shape).copy_(tiles)


def backward(
    formats: Scheme,
    program: Recorder,
    saved: Saved,
    gradient: torch.Tensor,
    causal: bool,
    scale: float,
) -> list[torch.Tensor]:
    keys, query = saved.operands, saved.operands.query
    batch, heads, query_length, head_dim = query.shape
    dim, blocks = keys.key.shape[1], batch * heads * -(-query_length // TILE)
    # dP is to V what the logits are to K, so V is centred, rotated and rounded as a key is.
    as_key = (query, saved.value, saved.value, saved.keep)
    values = quantise(program, *as_key, scale, formats, balanced=False)

    operands = [program.empty(torch.int8, blocks, TILE, dim) for _ in range(4)]
    vectors = program.empty(torch.float32, blocks, 3, TILE)
    non_finite = program.empty(torch.float32, batch * keys.kv_heads)
    columns = program.empty(torch.int8, *keys.key.shape)
    program.call(torch.Tensor.zero_, non_finite)
    program.call(_write_columns, columns, keys.key)
    shared = (
        *operands, vectors, non_finite, keys.key, keys.key_scale, keys.key_affine,
        values.key, values.key_scale, keys.statistics.counts, scale, keys.log2_scale,
        heads, keys.kv_heads, query_length, keys.key_length, keys.tiles,
    )  # fmt: skip
    launch = functools.partial(
        program.launch, HEAD_DIM=head_dim, D=dim, N=formats.keys_per_tile,
        TURN=queries_per_turn(dim), CAUSAL=causal, enable_fp_fusion=False, num_stages=3,
    )  # fmt: skip

    dq, dk, dv = empty_gradients(program, saved)
    strided, means = (query, saved.output, gradient, dq), values.key_affine
    strides = [stride for each in strided for stride in wide_strides(each)]
    launch(bwd_kernel_dq, (blocks,), *shared, columns, means, saved.lse, *strided, *strides)
    grid = (batch * keys.kv_heads * -(-keys.key_length // TILE),)
    launch(bwd_kernel_dkv, grid, *shared, keys.statistics.order, dk, dv, *wide_strides(dk))
    return [dq, dk, dv]
