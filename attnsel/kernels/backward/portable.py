"""The portable backward's launches. All its products are INT8, and it needs no atomics."""

from __future__ import annotations

import functools

import torch

from attnsel.kernels.backward.portable_dkv import bwd_kernel_dkv
from attnsel.kernels.backward.portable_dq import bwd_kernel_dq
from attnsel.kernels.backward.saved import Gradients, Saved, empty_gradients
from attnsel.kernels.direct_launch import launch
from attnsel.kernels.forward.quantise import aligned, key_means, quantise, wide_strides
from attnsel.kernels.scheme import BACKWARD_TILE as TILE
from attnsel.kernels.scheme import Scheme, queries_per_turn


def _columns(rows: torch.Tensor) -> torch.Tensor:
    """As `store_operand` writes them, for turns of TILE."""
    tiles = rows.view(-1, TILE // 16, 2, 4, 2, rows.shape[1])
    return tiles.permute(0, 5, 1, 3, 2, 4).contiguous()


def backward(
    formats: Scheme, saved: Saved, gradient: torch.Tensor, causal: bool, scale: float
) -> Gradients:
    query, output, gradient = aligned(saved.query), aligned(saved.output), aligned(gradient)
    batch, heads, query_length, head_dim = query.shape
    dim, blocks = saved.key.shape[1], batch * heads * -(-query_length // TILE)
    # dP is to V what the logits are to K, so V is centred, rotated and rounded as a key is.
    values = quantise(query, saved.value, saved.value, saved.keep, scale, formats)
    values = values._replace(value=values.key)  # frees a copy that only a forward needs
    kv_heads, key_length = values.kv_heads, values.key_length

    operands = query.new_empty(4, blocks, TILE, dim, dtype=torch.int8)
    vectors = query.new_empty(blocks, 3, TILE, dtype=torch.float32)
    non_finite = query.new_zeros(batch * kv_heads, dtype=torch.float32)
    shared = (
        *operands, vectors, non_finite, saved.key, saved.key_scale, values.key, values.key_scale,
        values.key_counts, scale, values.log2_scale,
        heads, kv_heads, query_length, key_length, values.tiles,
    )  # fmt: skip
    constants = (head_dim, dim, formats.keys_per_tile, queries_per_turn(dim), causal)
    run = functools.partial(launch, constants=constants, fuse=False, num_stages=3)

    dq, dk, dv = empty_gradients(saved)
    strided = (query, output, gradient, dq)
    strides = [stride for each in strided for stride in wide_strides(each)]
    own: tuple[object, ...] = (
        _columns(saved.key),
        key_means(values),
        saved.lse,
        *strided,
        *strides,
    )
    run(bwd_kernel_dq, (blocks, 1), values.types, (*shared, *own))

    grid = (batch * kv_heads * -(-key_length // TILE), 1)
    own = (values.order, dk, dv, *wide_strides(dk))
    run(bwd_kernel_dkv, grid, values.types, (*shared, *own))
    return dq, dk, dv
