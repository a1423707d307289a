"""Sparse attention's true error, its estimate and its density, on clips through dinov2-small.

Without a GPU, float32 attention over the same tiles stands in for the INT8 kernel.
"""

from __future__ import annotations

import argparse
import math

import clips
import torch
import torch.nn.functional as F

import attnsel
from attnsel.autotune.verify import relative_error
from attnsel.core.text import table
from attnsel.kernels import portable
from attnsel.sparse import call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def in_float32(
    tensors: list[torch.Tensor], count: torch.Tensor, scale: float, kept: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For keys in whole tiles, with none hidden."""
    shape = portable.tiling(False, tensors[0].shape[2], "int8")
    query, key, value = (x.float() for x in tensors)
    output, lse = torch.zeros_like(query), torch.full_like(query[..., 0], -math.inf)
    for head, block in kept.any(2).nonzero().tolist():
        rows = slice(block * shape.rows, (block + 1) * shape.rows)
        keys, values = (x[head].view(kept.shape[2], -1)[kept[head, block]] for x in (key, value))
        logits = query[head, rows] * scale @ keys.view(-1, key.shape[2]).T
        lse[head, rows] = logits.logsumexp(1)
        output[head, rows] = logits.softmax(1) @ values.view(-1, key.shape[2])
    return output.to(tensors[0]), lse


def measure(tensors: list[torch.Tensor], options: attnsel.Sparse) -> list[float]:
    """Density, estimated error, true error and the worst head's, over 4096 random rows."""
    query, key, value = tensors
    output, density, estimate = call.attend(
        query, key, value, None, query.shape[3] ** -0.5, options
    )
    rows = torch.randperm(query.shape[2], generator=torch.Generator().manual_seed(0))[:4096]
    exact = F.scaled_dot_product_attention(query[:, :, rows].float(), key.float(), value.float())
    heads = map(relative_error, output[0][:, rows], exact[0])
    return [float(density), float(estimate), relative_error(output[:, :, rows], exact), max(heads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", default=["coffee", "rocket"])
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--layers", type=int, nargs="+", default=range(12))
    parser.add_argument("--density", type=float, help="instead of the budgets 0.05 and 0.1")
    options = parser.parse_args()
    if DEVICE == "cpu":
        call.run_tiles = in_float32
    budgets = {f"max_error={each}": attnsel.Sparse(each) for each in (0.05, 0.1)}
    if options.density:
        budgets = {f"density={options.density}": attnsel.Sparse(density=options.density)}
    rows = []
    for photograph in options.photographs:
        layers = clips.activations(photograph, options.frames, DEVICE)
        for label, budget in budgets.items():
            found = torch.tensor([measure(layers[each], budget) for each in options.layers])
            density, estimate, true, head = found.T
            ratios = estimate / true
            figures = (density.mean(), true.mean(), true.max(), head.max(), *ratios.aminmax())
            rows.append([photograph, label, *(f"{each:.3f}" for each in figures)])
    headings = ["Mean density", "Mean error", "Worst layer", "Worst head", "Estimate / true", "to"]
    print(DEVICE, table(["Clip", "Budget", *headings], rows), sep="\n")


if __name__ == "__main__":
    main()
