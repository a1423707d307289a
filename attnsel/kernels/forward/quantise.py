"""Turning strided k and v into the attention kernels' operands. Those quantise q themselves."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from attnsel.kernels import scheme
from attnsel.kernels.direct_launch import launch
from attnsel.kernels.forward.channel_statistics import CHANNELS, CHUNKS, channel_statistics
from attnsel.kernels.forward.quantise_kernel import quantise_keys_and_values
from attnsel.kernels.scheme import Scheme

_PROGRAMS = 528  # about this many share the second pass, and each loops over its share of tiles
_DTYPES = {"float16": torch.float16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}


class Operands(NamedTuple):
    """D is the padded head dim, and N the keys in a tile."""

    query: torch.Tensor  # [B, H, Sq, head dim], as it came
    log2_scale: float
    key: torch.Tensor  # int8 [B * Hkv * tiles * N, D], kept keys first
    key_scale: torch.Tensor  # [B * Hkv * tiles]
    value: torch.Tensor  # 8-bit [B * Hkv * tiles * D, N], or float16 in the shape of key
    value_affine: torch.Tensor  # [B * Hkv, 2, D]: each channel's scale, then its shift
    key_counts: torch.Tensor | None  # int32 [B], when there is a mask
    kv_heads: int
    key_length: int
    tiles: int
    value_offsets: torch.Tensor | None  # int32 [B * Hkv * tiles, D], to add to each tile's INT8 P.V
    types: Hashable  # for `launch`
    statistics: torch.Tensor  # `channel_statistics`' Partials
    order: torch.Tensor | None  # int32 [B, Sk]: the kept keys, first


class Statistics(NamedTuple):
    partials: torch.Tensor
    order: torch.Tensor | None
    counts: torch.Tensor | None
    samples: int  # the keys in K's sum, without a mask


class Sorting(NamedTuple):
    """For sparse attention: each head's own order, and its whole tiles' summaries."""

    key_order: torch.Tensor  # int32 [B * H, Sk]
    key_means: torch.Tensor  # [B, H, tiles, head dim]
    value_means: torch.Tensor


def wide_strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The batch, head and row strides in units of 8 elements."""
    batch, head, row, _ = tensor.stride()
    return batch // 8, head // 8, row // 8


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    batch, head, row, channel = tensor.stride()
    if channel == 1 and (batch | head | row) % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def measure(key: torch.Tensor, value: torch.Tensor, keep: torch.Tensor | None) -> Statistics:
    """The first pass, over aligned [B, H, S, D] inputs. `keep` is a bool [B or 1, Sk]."""
    batch, kv_heads, key_length, head_dim = key.shape
    dim, empty = scheme.padded_head_dim(head_dim), key.new_empty
    order, counts, keep_batch, stride = None, None, 0, scheme.key_sample_stride(key_length)
    if keep is not None:
        if keep.stride(1) != 1 or keep.data_ptr() % 16:
            keep = keep.clone(memory_format=torch.contiguous_format)
        order = empty((batch, key_length), dtype=torch.int32)
        counts, keep_batch = empty(batch, dtype=torch.int32), keep.stride(0) * (len(keep) > 1)
        stride = 1  # a sample could miss every kept key
    partials = empty((batch * kv_heads, 3, CHUNKS.value, dim), dtype=torch.float32)
    launch(
        channel_statistics,
        (batch * kv_heads * dim // CHANNELS.value, CHUNKS.value + (keep is not None)),
        (key.device, key.dtype, keep is None),
        (keep, keep_batch, stride, order, counts, key, value, kv_heads, key_length,
         *wide_strides(key), *wide_strides(value), partials),
        (head_dim, dim),
        num_warps=2,
    )  # fmt: skip
    return Statistics(partials, order, counts, -(-key_length // stride))


def write_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    found: Statistics,
    scale: float,
    formats: Scheme,
    sorting: Sorting | None = None,
) -> Operands:
    """The second pass."""
    batch, kv_heads, key_length, head_dim = key.shape
    dim, tile_keys = scheme.padded_head_dim(head_dim), formats.keys_per_tile
    batch_heads, tiles = batch * kv_heads, -(-key_length // tile_keys)
    partials, order, counts, samples = found
    sources = [(order if sorting is None else sorting.key_order, key, value, tiles)]
    if sorting is not None:
        summary_tiles = -(-tiles // tile_keys)
        sources.append((None, sorting.key_means, sorting.value_means, summary_tiles))
        tiles += summary_tiles

    all_tiles, empty = batch_heads * tiles, query.new_empty
    key_int8 = empty((all_tiles * tile_keys, dim), dtype=torch.int8)
    shape = key_int8.shape if formats.values == "float16" else (all_tiles * dim, tile_keys)
    narrow_value = empty(shape, dtype=_DTYPES[formats.values])
    key_scale = empty(all_tiles, dtype=torch.float32)
    affine = empty((batch_heads, 2, dim), dtype=torch.float32)
    offsets = empty((all_tiles, dim), dtype=torch.int32) if formats.values == "int8" else None
    tensors = (key_int8, key_scale, narrow_value, affine)
    types = (query.device, query.dtype, formats.values, counts is None)
    for are_summaries, (rows, keys, values, own_tiles) in enumerate(sources):
        launch(
            quantise_keys_and_values,
            (2 * batch_heads, max(1, min(own_tiles, _PROGRAMS // (2 * batch_heads)))),
            types,
            (rows, counts, keys, values, kv_heads, key_length, *wide_strides(keys),
             *wide_strides(values), partials, *tensors, offsets, tiles, samples),
            (head_dim, dim, tile_keys, formats.value_peak, formats.integer_softmax,
             sorting is not None, bool(are_summaries)),
        )  # fmt: skip
    sizes = (kv_heads, key_length, tiles)
    return Operands(
        query, scale * scheme.LOG2_E, *tensors, counts, *sizes, offsets, types, partials, order
    )


def quantise(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    scale: float,
    formats: Scheme,
) -> Operands:
    """Quantise [B, H, S, D] inputs, dropping the keys that `keep` [B or 1, Sk] hides."""
    query, key, value = aligned(query), aligned(key), aligned(value)
    return write_tiles(query, key, value, measure(key, value, keep), scale, formats)


def key_means(operands: Operands) -> torch.Tensor:
    """[B, Hkv, head dim]: what centring took from K."""
    query, length, counts = operands.query, operands.key_length, operands.key_counts
    sums = (
        operands.statistics[:, 0, :, : query.shape[3]].sum(1).view(len(query), -1, query.shape[3])
    )
    if counts is None:
        return sums * (length / -(-length // scheme.key_sample_stride(length)))
    return sums * (length / counts.clamp_min(1).float())[:, None, None]


def removed_logits(operands: Operands) -> torch.Tensor:
    """[B, H, Sq]: what centring K took from each row's logits, in log2 units."""
    query = operands.query
    means = key_means(operands).repeat_interleave(query.shape[1] // operands.kv_heads, 1)
    # Not a matrix product, which autocast or TF32 would round.
    return (query * means[:, :, None]).sum(3) * operands.log2_scale
