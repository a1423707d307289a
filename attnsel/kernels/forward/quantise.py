"""Turning strided k and v into the attention kernels' operands. Those quantise q themselves."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from attnsel.kernels import scheme
from attnsel.kernels.forward.channel_statistics import CHANNELS, CHUNKS, PLANES, channel_statistics
from attnsel.kernels.forward.quantise_kernel import quantise_keys_and_values
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import Scheme

_PROGRAMS = 528  # about this many share the second pass, and each loops over its share of tiles
_DTYPES = {"float16": torch.float16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}


class Statistics(NamedTuple):
    partials: torch.Tensor
    order: torch.Tensor | None  # int32 [B, Sk]: the kept keys, first
    counts: torch.Tensor | None
    samples: int  # the keys in K's sum, without a mask


class Operands(NamedTuple):
    """D is the padded head dim, and N the keys in a tile."""

    query: torch.Tensor  # [B, H, Sq, head dim], as it came
    log2_scale: float
    key: torch.Tensor  # int8 [B * Hkv * tiles * N, D], kept keys first
    key_scale: torch.Tensor  # [B * Hkv * tiles]
    value: torch.Tensor  # 8-bit [B * Hkv * tiles * D, N], or float16 in the shape of key
    value_affine: torch.Tensor  # [B * Hkv, 2, D]: each channel's scale, then its shift
    key_affine: torch.Tensor  # [B * Hkv, 2, D]: each channel's gain for the queries, then K's mean
    key_counts: torch.Tensor  # int32 [B * Hkv]: the keys to attend to
    kv_heads: int
    key_length: int
    tiles: int
    value_offsets: torch.Tensor | None  # int32 [B * Hkv * tiles, D], to add to each tile's INT8 P.V
    statistics: Statistics


class Sorting(NamedTuple):
    """For sparse attention: each head's own order, and its whole tiles' summaries."""

    key_order: torch.Tensor  # int32 [B * H, Sk]
    key_means: torch.Tensor  # [B, H, tiles, head dim]
    value_means: torch.Tensor


def wide_strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The batch, head and row strides in units of 8 elements."""
    batch, head, row, _ = tensor.stride()
    return batch // 8, head // 8, row // 8


def measure(
    program: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
) -> Statistics:
    """The first pass, over [B, H, S, D] inputs. `keep` is a bool [B or 1, ..., Sk]."""
    batch, kv_heads, key_length, head_dim = key.shape
    dim = scheme.padded_head_dim(head_dim)
    order, counts, keep_batch, stride = None, None, 0, scheme.key_sample_stride(key_length)
    if keep is not None:
        order = program.empty(torch.int32, batch, key_length)
        counts, keep_batch = program.empty(torch.int32, batch), key_length * (len(keep) > 1)
        stride = 1  # a sample could miss every kept key
    partials = program.empty(torch.float32, batch * kv_heads, PLANES.value, CHUNKS.value, dim)
    program.launch(
        channel_statistics,
        (batch * kv_heads * dim // CHANNELS.value, CHUNKS.value + (keep is not None)),
        keep, keep_batch, stride, order, counts, key, value, kv_heads, key_length,
        *wide_strides(key), *wide_strides(value), partials,
        query, query.shape[1] // kv_heads, query.shape[2], *wide_strides(query),
        HEAD_DIM=head_dim, D=dim, num_warps=2,
    )  # fmt: skip
    return Statistics(partials, order, counts, -(-key_length // stride))


def write_tiles(
    program: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    found: Statistics,
    scale: float,
    formats: Scheme,
    sorting: Sorting | None = None,
    *,
    max_error: float = math.inf,
) -> Operands:
    """The second pass. The kernels skip a head that is sure to miss `max_error`."""
    batch, kv_heads, key_length, head_dim = key.shape
    dim, tile_keys = scheme.padded_head_dim(head_dim), formats.keys_per_tile
    batch_heads, tiles = batch * kv_heads, -(-key_length // tile_keys)
    partials, order, counts, samples = found
    sources = [(order if sorting is None else sorting.key_order, key, value, tiles)]
    if sorting is not None:
        summary_tiles = -(-tiles // tile_keys)
        sources.append((None, sorting.key_means, sorting.value_means, summary_tiles))
        tiles += summary_tiles

    all_tiles, empty = batch_heads * tiles, program.empty
    key_int8 = empty(torch.int8, all_tiles * tile_keys, dim)
    shape = key_int8.shape if formats.values == "float16" else (all_tiles * dim, tile_keys)
    narrow_value = empty(_DTYPES[formats.values], *shape)
    key_scale, affine = empty(torch.float32, all_tiles), empty(torch.float32, batch_heads, 2, dim)
    offsets = empty(torch.int32, all_tiles, dim) if formats.values == "int8" else None
    key_affine, head_counts = empty(torch.float32, *affine.shape), empty(torch.int32, batch_heads)
    tensors = (key_int8, key_scale, narrow_value, affine, key_affine, head_counts)
    norm_limit = scheme.noise_limit(max_error) / scheme.noise_per_norms(scale, dim)
    for are_summaries, (rows, keys, values, own_tiles) in enumerate(sources):
        program.launch(
            quantise_keys_and_values,
            (2 * batch_heads, max(1, min(own_tiles, _PROGRAMS // (2 * batch_heads)))),
            rows, counts, keys, values, kv_heads, key_length,
            *wide_strides(keys), *wide_strides(values), partials, *tensors, offsets,
            norm_limit, tiles, samples,
            HEAD_DIM=head_dim, D=dim, N=tile_keys, VALUE_PEAK=formats.value_peak,
            BOUNDED=formats.integer_softmax, SORTED=sorting is not None,
            SUMMARIES=bool(are_summaries),
        )  # fmt: skip
    sizes = (kv_heads, key_length, tiles)
    return Operands(query, scale * scheme.LOG2_E, *tensors, *sizes, offsets, found)


def quantise(
    program: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    scale: float,
    formats: Scheme,
    **options: Any,
) -> Operands:
    """Quantise [B, H, S, D] inputs, dropping the keys that `keep` hides."""
    found = measure(program, query, key, value, keep)
    return write_tiles(program, query, key, value, found, scale, formats, **options)
