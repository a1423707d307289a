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
from benchmarks.shared import clips
from benchmarks.shared.calls import Layer


def measure(tensors: list[torch.Tensor], options: attnsel.Sparse) -> list[float]:
    """Density, the worst head's estimate, the true error, the worst head's, and heads redone."""
    (query, key, value), layer = tensors, Layer()
    attnsel.set_backend(layer, options)
    output, route = layer(*tensors), route_of(layer)
    assert route is not None
    estimate, redone, density = route.record.tallies["sparse"].totals()
    exact = F.scaled_dot_product_attention(query.half(), key.half(), value.half())
    heads = map(relative_error, output[0], exact[0])
    return [density or 0, estimate, relative_error(output, exact), max(heads), redone]


def tables(options: argparse.Namespace) -> Iterator[str]:
    budgets = {f"max_error={each}": attnsel.Sparse(each) for each in (0.05, 0.1)}
    if options.density:
        budgets = {f"density={options.density}": attnsel.Sparse(density=options.density)}
    rows = []
    for photograph in options.photographs or clips.HELD_OUT:
        layers = clips.activations(photograph)
        for label, budget in budgets.items():
            found = torch.tensor([measure(layers[each], budget) for each in options.layers])
            density, estimate, true, head, redone = found.T
            ratios = estimate / head
            figures = (density.mean(), true.mean(), true.max(), head.max(), *ratios.aminmax())
            rows.append(
                [photograph, label, *(f"{each:.3f}" for each in figures), int(redone.sum())]
            )
    headings = ["Mean density", "Mean error", "Worst layer", "Worst head", "Estimate / true", "to"]
    yield table(["Clip", "Budget", *headings, "Heads redone"], rows)
