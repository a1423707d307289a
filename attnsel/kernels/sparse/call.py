"""One sparse call: sort, choose tiles, run them on an INT8 kernel, and measure the error."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attnsel.core.sparse import Sparse
from attnsel.kernels.forward import variants
from attnsel.kernels.forward.quantise import Sorting, aligned, measure, write_tiles
from attnsel.kernels.forward.variants import KernelKey, Variant
from attnsel.kernels.scheme import LOG2_E, ValueFormat
from attnsel.kernels.sparse import order, samples, tiles
from attnsel.kernels.sparse.scheme import Shape

_OUTLIERS = 512
_MARGIN = 0.9  # of the budget, for the rows that were not sampled
_ROUNDING_ERROR: dict[ValueFormat, float] = {"e4m3": 0.03, "int8": 0.016, "float16": 0.011}


class Outcome(NamedTuple):
    output: torch.Tensor
    density: torch.Tensor
    error: torch.Tensor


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
    variant: Variant,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    scale: float,
    options: Sparse,
) -> Outcome:
    """On [B, H, S, D], with `keep` a bool [B or 1, Sk]. Nothing is read by the host."""
    query, key, value = aligned(query), aligned(key), aligned(value)
    keep = None if keep is None else keep.contiguous()
    shape, log2_scale = shape_for(variant, query.shape[2], key.shape[2]), scale * LOG2_E
    with variants.device_of(query.device):
        found = measure(key, value, keep)
        tokens = order.sort_tokens(query, key, value, keep, found, shape.outliers)
        ranking, errors = tiles.rank(tokens, log2_scale, shape, options.density), None
        if options.density is None:
            errors = samples.errors_by_density(tokens, ranking, log2_scale, shape)
        allowed = allowed_error(variant, options)
        lists, densities = tiles.list_tiles(tokens, ranking, errors, allowed, shape)

        sorting = Sorting(tokens.key_order, ranking.key_means, ranking.value_means)
        operands = write_tiles(query, key, value, found, scale, variant.formats, sorting)
        output = variants.empty_output(query)
        variant.attend(operands, output, None, False, lists)
        return Outcome(output, densities.mean(), samples.error_of(output, tokens, log2_scale))


def choices(gpu: variants.GpuInfo, head_dim: int, precise: bool) -> list[Variant]:
    """Fastest first."""
    first = variants.variants(gpu, head_dim, "float16" if precise else "e4m3")[0]
    return [first] * (first.name == variants.HOPPER) + variants.variants(gpu, head_dim, "int8")


def _error_against_float64(variant: Variant, kernel_key: KernelKey) -> float:
    """With every tile run; and with tokens of two kinds, which summaries stand in for well."""
    (query, key, value), keep, scale, _ = variants.seeded_call(kernel_key)
    kinds, errors = torch.arange(key.shape[2], device="cpu") % 2, []
    alike = (key, key[:, :, kinds] / 4, value[:, :, kinds] + value)
    for tensors, density in (((query, key, value), 1), (alike, 0.1)):
        q, k, v = (x.double() for x in tensors)
        expected = F.scaled_dot_product_attention(q, k, v, keep)
        moved = (None if x is None else x.to(kernel_key.device) for x in (*tensors, keep))
        outcome = attend(variant, *moved, scale, Sparse(density=density))  # type: ignore[arg-type, call-arg]
        errors.append(variants.relative_error(outcome.output, expected))
    return float(torch.stack(errors).max())


@functools.cache
def verified_variant(
    kernel_key: KernelKey, precise: bool
) -> tuple[Variant | None, tuple[str, ...]]:
    """The fastest kernel that is right on tile lists on this device, and why not the others."""
    found = choices(variants.gpu_of(kernel_key.device), kernel_key.head_dim, precise)
    return variants.first_sound(found, _error_against_float64, kernel_key)
