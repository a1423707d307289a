"""One sparse call: sort, choose tiles, and run them on an INT8 kernel."""

from __future__ import annotations

import math

import torch

from attnsel.core.sparse import Sparse
from attnsel.kernels.forward import variants
from attnsel.kernels.forward.quantise import Sorting, measure, write_tiles
from attnsel.kernels.forward.variants import Variant
from attnsel.kernels.groups import head_groups, keep_of
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import LOG2_E, ValueFormat
from attnsel.kernels.sparse import order, samples, tiles
from attnsel.kernels.sparse.scheme import Shape

_OUTLIERS = 512
_MARGIN = 0.85  # of the budget, so that the check seldom has to redo a head
_ROUNDING_ERROR: dict[ValueFormat, float] = {"e4m3": 0.03, "int8": 0.016, "float16": 0.011}


def is_precise(options: Sparse) -> bool:
    """Whether FP8's rounding would take most of the budget."""
    return options.density is None and options.max_error < 0.05


def shape_for(variant: Variant, query_length: int, key_length: int) -> Shape:
    outliers = min(_OUTLIERS, query_length // 32, key_length // 32)
    return Shape(variant.block_rows, variant.formats.keys_per_tile, outliers)


def allowed_error(variant: Variant, options: Sparse) -> float:
    """What the budget leaves for skipping tiles."""
    rounding = _ROUNDING_ERROR[variant.formats.values]
    return math.sqrt(max((_MARGIN * options.max_error) ** 2 - rounding**2, 0))


def attend(
    program: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    *,
    variant: Variant,
    scale: float,
    options: Sparse,
) -> list[torch.Tensor]:
    """The launcher, of the output and of each block's density. Nothing is read by the host."""
    shape, log2_scale = shape_for(variant, query.shape[2], key.shape[2]), scale * LOG2_E
    output, blocks = program.empty_like(query), -(-query.shape[2] // shape.block_rows)
    densities = program.empty(torch.float32, *query.shape[:2], blocks)
    allowed = allowed_error(variant, options)
    for heads, _ in head_groups(query, key):
        tensors, kept = (query[heads], key[heads], value[heads]), keep_of(keep, heads)
        found = measure(program, *tensors, kept)
        tokens = order.sort_tokens(program, variant.gpu, *tensors, kept, found, shape.outliers)
        ranking, errors = tiles.rank(program, tokens, log2_scale, shape, options.density), None
        if options.density is None:
            errors = samples.errors_by_density(program, tokens, ranking, log2_scale, shape)
        lists = tiles.list_tiles(program, tokens, ranking, errors, allowed, shape, densities[heads])
        sorting = Sorting(tokens.key_order, ranking.key_means, ranking.value_means)
        operands = write_tiles(program, *tensors, found, scale, variant.formats, sorting)
        variant.attend(program, operands, output[heads], None, False, lists)
    return [output, densities]


def choices(gpu: variants.GpuInfo, head_dim: int, precise: bool) -> list[Variant]:
    """Fastest first."""
    first = variants.variants(gpu, head_dim, "float16" if precise else "e4m3")[0]
    return [first] * (first.name == variants.HOPPER) + variants.variants(gpu, head_dim, "int8")
