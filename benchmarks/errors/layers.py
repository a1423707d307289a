"""Each layer's error in two pretrained models, as `attnsel.compare` finds it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from matplotlib import pyplot
from skimage import data
from transformers import AutoModel

import attnsel

BACKENDS = {"int8_fp8": "#0b5cad", "int8": "#7db4e6", "flash": "#777777"}


def tables(options: argparse.Namespace) -> Iterator[str]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None].to(device) / 127.5 - 1
    large, small = (
        F.interpolate(photo, side, mode="bicubic", antialias=True) for side in (224, 32)
    )
    noised = 0.7 * small + 0.7 * torch.randn_like(small)
    runs = {
        "facebook/dinov2-small": (AutoModel, (large * 2.2,)),
        "google/ddpm-cifar10-32": (UNet2DModel, (noised, 300)),
    }

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    for panel, (name, (kind, inputs)) in zip(panels, runs.items(), strict=True):
        model = kind.from_pretrained(name).to(device)
        with (
            attnsel.compare(model, list(BACKENDS)) as comparison,
            torch.no_grad(),
            torch.autocast(device, torch.float16),
        ):
            model(*inputs)
        yield f"{name}\n{comparison}"
        for backend, colour in BACKENDS.items():
            errors = [layer.errors[backend] for layer in comparison.layers.values()]
            panel.plot(errors, marker="o", label=backend, color=colour)
        panel.axhline(0.02, color="black", linewidth=0.8, linestyle="--", label="max_error=0.02")
        panel.set(title=name, xlabel="Attention layer", xticks=range(len(comparison.layers)))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Relative error against float64")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside right upper")
    if options.charts:
        figure.savefig(options.charts / "layer_errors.png", dpi=110)
