"""Sparse attention's true error, its estimate and its density, on clips through dinov2-small."""

from __future__ import annotations

import argparse

import clips
import peers
import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.text import table
from attnsel.kernels.forward import variants
from attnsel.kernels.sparse import call
from attnsel.planning.autotune.verify import relative_error


def measure(tensors: list[torch.Tensor], options: attnsel.Sparse) -> list[float]:
    """Density, estimated error, true error and the worst head's, over all rows."""
    query, key, value = tensors
    head_dim = query.shape[3]
    variant = call.choices(variants.gpu_of(query.device), head_dim, call.is_precise(options))[0]
    output, density, estimate = call.attend(
        variant, query, key, value, None, head_dim**-0.5, options
    )
    exact = F.scaled_dot_product_attention(query.half(), key.half(), value.half())
    heads = map(relative_error, output[0], exact[0])
    return [float(density), float(estimate), relative_error(output, exact), max(heads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", default=clips.HELD_OUT)
    parser.add_argument("--layers", type=int, nargs="+", default=range(12))
    parser.add_argument("--density", type=float, help="instead of the budgets 0.05 and 0.1")
    options = parser.parse_args()
    budgets = {f"max_error={each}": attnsel.Sparse(each) for each in (0.05, 0.1)}
    if options.density:
        budgets = {f"density={options.density}": attnsel.Sparse(density=options.density)}
    rows = []
    for photograph in options.photographs:
        layers = clips.activations(photograph)
        for label, budget in budgets.items():
            found = torch.tensor([measure(layers[each], budget) for each in options.layers])
            density, estimate, true, head = found.T
            ratios = estimate / true
            figures = (density.mean(), true.mean(), true.max(), head.max(), *ratios.aminmax())
            rows.append([photograph, label, *(f"{each:.3f}" for each in figures)])
    headings = ["Mean density", "Mean error", "Worst layer", "Worst head", "Estimate / true", "to"]
    print(peers.versions(), table(["Clip", "Budget", *headings], rows), sep="\n")


if __name__ == "__main__":
    main()
