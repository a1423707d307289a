"""Turning strided q, k and v into the attention kernels' operands."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from attnsel.kernels import passes, scheme
from attnsel.kernels.direct_launch import launch
from attnsel.kernels.scheme import Scheme

# About this many programs share a pass, and each loops over its share of the rows.
_QUERY_PROGRAMS, _KEY_VALUE_PROGRAMS = 396, 1056
_CHUNKS: int = passes.CHUNKS.value


class Operands(NamedTuple):
    """D is the padded head dim, and N the keys in a tile."""

    query: torch.Tensor  # int8 [B, H, Sq, >= D], negated: the best key has the lowest product
    query_scale: torch.Tensor  # [B * H * Sq], from integer logits to log2 units
    key: torch.Tensor  # int8 [B * Hkv * tiles * N, D], kept keys first
    key_scale: torch.Tensor  # [B * Hkv * tiles]
    value: torch.Tensor  # e4m3 [B * Hkv * tiles * D, N], or float16 in the shape of key
    value_affine: torch.Tensor  # [B * Hkv, 2, D]: each channel's scale, then its shift
    key_counts: torch.Tensor | None  # int32 [B], when there is a mask
    kv_heads: int
    key_length: int
    tiles: int
    types: Hashable  # for `launch`


def _grid(batch_heads: int, blocks: int, programs: int) -> tuple[int, int]:
    return batch_heads, max(1, min(blocks, programs // batch_heads))


def wide_strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The batch, head and row strides in units of 16 bytes."""
    unit = 16 // tensor.element_size()
    batch, head, row, _ = tensor.stride()
    return batch // unit, head // unit, row // unit


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    batch, head, row, channel = tensor.stride()
    if channel == 1 and (batch | head | row) % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def quantise(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    scale: float,
    output: torch.Tensor,
    formats: Scheme,
) -> Operands:
    """Quantise [B, H, S, D] inputs, dropping the keys that `keep` [B or 1, Sk] hides.

    The INT8 queries are parked in `output`: a kernel reads each row before it writes it.
    """
    query, key, value = _aligned(query), _aligned(key), _aligned(value)
    batch, heads, query_length, head_dim = query.shape
    _, kv_heads, key_length, _ = key.shape
    dim, tile_keys = scheme.padded_head_dim(head_dim), formats.keys_per_tile
    batch_heads, tiles = batch * kv_heads, -(-key_length // tile_keys)

    types = (query.device, query.dtype, formats.fp8, keep is None)
    empty, bounded = query.new_empty, formats.integer_softmax

    if 2 * head_dim >= dim:
        query_int8 = output.view(torch.int8)
    else:
        query_int8 = empty((batch, heads, query_length, dim), dtype=torch.int8)
    query_scale = empty(batch * heads * query_length, dtype=torch.float32)
    order, counts, keep_batch = None, None, 0
    if keep is not None:
        if keep.stride(1) != 1 or keep.data_ptr() % 16:
            keep = keep.clone(memory_format=torch.contiguous_format)
        order = empty((batch, key_length), dtype=torch.int32)
        counts, keep_batch = empty(batch, dtype=torch.int32), keep.stride(0) * (len(keep) > 1)
    rows = 8192 // dim
    grid = _grid(batch * heads, -(-query_length // rows), _QUERY_PROGRAMS)
    launch(
        passes.quantise_queries,
        (grid[0], grid[1] + (keep is not None)),
        types,
        (query, query_int8, query_scale, scale * scheme.LOG2_E, heads, query_length,
         *wide_strides(query), *wide_strides(query_int8),
         keep, order, counts, key_length, keep_batch),
        (head_dim, dim, rows, bounded),
    )  # fmt: skip

    partials = empty((batch_heads, 3, _CHUNKS, dim), dtype=torch.float32)
    strides = (*wide_strides(key), *wide_strides(value))
    sources = (counts, key, value, kv_heads, key_length, *strides, partials)
    grid = (batch_heads * dim // scheme.ROTATION_WIDTH, _CHUNKS)
    launch(
        passes.channel_statistics, grid, types, (keep, keep_batch, *sources), (head_dim, dim, 32)
    )

    key_int8 = empty((batch_heads * tiles * tile_keys, dim), dtype=torch.int8)
    if formats.fp8:
        narrow_value = empty((batch_heads * tiles * dim, tile_keys), dtype=torch.float8_e4m3fn)
    else:
        narrow_value = empty(key_int8.shape, dtype=torch.float16)
    key_scale = empty(batch_heads * tiles, dtype=torch.float32)
    value_affine = empty((batch_heads, 2, dim), dtype=torch.float32)
    launch(
        passes.quantise_keys_and_values,
        _grid(2 * batch_heads, tiles, _KEY_VALUE_PROGRAMS),
        types,
        (order, *sources, key_int8, key_scale, narrow_value, value_affine, tiles),
        (head_dim, dim, tile_keys, formats.value_peak, bounded),
    )
    return Operands(
        query_int8, query_scale, key_int8, key_scale, narrow_value, value_affine,
        counts, kv_heads, key_length, tiles, types,
    )  # fmt: skip
