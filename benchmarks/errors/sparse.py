"""Sparse attention's true error, its estimate and its density, on clips through dinov2-small."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from attnsel.routing.subclass import route_of
from benchmarks.host import Layer
from benchmarks.shared import clips


def measure(tensors: list[torch.Tensor], options: attnsel.Sparse) -> list[float]:
    """Density, estimated error, true error and the worst head's, over all rows."""
    (query, key, value), layer = tensors, Layer()
    attnsel.set_backend(layer, options)
    output, route = layer(*tensors), route_of(layer)
    assert route is not None
    density, estimate = route.record.sparsity.density_and_error()
    exact = F.scaled_dot_product_attention(query.half(), key.half(), value.half())
    heads = map(relative_error, output[0], exact[0])
    return [density, estimate, relative_error(output, exact), max(heads)]


def tables(options: argparse.Namespace) -> Iterator[str]:
    budgets = {f"max_error={each}": attnsel.Sparse(each) for each in (0.05, 0.1)}
    if options.density:
        budgets = {f"density={options.density}": attnsel.Sparse(density=options.density)}
    rows = []
    for photograph in options.photographs or clips.HELD_OUT:
        layers = clips.activations(photograph)
        for label, budget in budgets.items():
            found = torch.tensor([measure(layers[each], budget) for each in options.layers])
            density, estimate, true, head = found.T
            ratios = estimate / true
            figures = (density.mean(), true.mean(), true.max(), head.max(), *ratios.aminmax())
            rows.append([photograph, label, *(f"{each:.3f}" for each in figures)])
    headings = ["Mean density", "Mean error", "Worst layer", "Worst head", "Estimate / true", "to"]
    yield table(["Clip", "Budget", *headings], rows)
