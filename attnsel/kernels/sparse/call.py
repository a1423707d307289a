"""One sparse call: sort, choose tiles, run them on an INT8 kernel, and measure the error."""

from __future__ import annotations

import math

import torch

from attnsel.core.sparse import Sparse
from attnsel.kernels.forward import variants
from attnsel.kernels.forward.quantise import Sorting, measure, write_tiles
from attnsel.kernels.forward.variants import Variant
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import LOG2_E, ValueFormat
from attnsel.kernels.sparse import order, samples, tiles
from attnsel.kernels.sparse.scheme import Shape

_OUTLIERS = 512
_MARGIN = 0.9  # of the budget, for the rows that were not sampled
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
    """The launcher, of the output and of its density and error. Nothing is read by the host."""
    shape, log2_scale = shape_for(variant, query.shape[2], key.shape[2]), scale * LOG2_E
    found = measure(program, key, value, keep)
    tokens = order.sort_tokens(program, variant.gpu, query, key, value, keep, found, shape.outliers)
    ranking, errors = tiles.rank(program, tokens, log2_scale, shape, options.density), None
    if options.density is None:
        errors = samples.errors_by_density(program, tokens, ranking, log2_scale, shape)
    allowed = allowed_error(variant, options)
    lists, densities = tiles.list_tiles(program, tokens, ranking, errors, allowed, shape)

    sorting = Sorting(tokens.key_order, ranking.key_means, ranking.value_means)
    operands = write_tiles(program, query, key, value, found, scale, variant.formats, sorting)
    output = program.empty_like(query)
    variant.attend(program, operands, output, None, False, lists)
    return [output, samples.density_and_error(program, output, tokens, densities, log2_scale)]


def choices(gpu: variants.GpuInfo, head_dim: int, precise: bool) -> list[Variant]:
    """Fastest first."""
    first = variants.variants(gpu, head_dim, "float16" if precise else "e4m3")[0]
    return [first] * (first.name == variants.HOPPER) + variants.variants(gpu, head_dim, "int8")
