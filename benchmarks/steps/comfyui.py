"""Whole runs of ComfyUI's sampler on its own models, with the backend node and without."""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from attnsel.comfyui.nodes import AttnselBackend, AttnselReport
from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from benchmarks.shared.calls import DEVICE
from benchmarks.steps.contest import timed

PLAIN = "plain ComfyUI"


class Work(NamedTuple):
    kind: str
    """A class in ComfyUI's supported_models."""
    config: dict[str, Any]
    latent: tuple[int, ...]
    text: tuple[int, ...]
    steps: int
    cfg: float


_WAN = {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}
_SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "num_classes": "sequential",
    "use_spatial_transformer": True, "legacy": False, "num_res_blocks": [2, 2, 2],
    "channel_mult": [1, 2, 4], "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
}  # fmt: skip
WORKS = {
    "wan": Work("WAN21_T2V", _WAN, (1, 16, 21, 60, 104), (1, 512, 4096), 2, 1.0),
    "sdxl": Work("SDXL", _SDXL, (1, 4, 128, 128), (1, 77, 2048), 20, 7.0),
}


def _comfy(name: str) -> Any:
    return importlib.import_module(f"comfy.{name}")


def build(work: Work) -> Any:
    """With random weights, in float16, as ComfyUI loads these models."""
    kind = getattr(_comfy("supported_models"), work.kind)
    config = kind(kind.unet_config | work.config)
    config.set_inference_dtype(torch.float16, None)
    model = config.get_model({}, device=DEVICE)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.fill_(name.endswith("weight"))
    return _comfy("model_patcher").ModelPatcher(model, DEVICE, DEVICE)


def sample(model: Any, work: Work) -> Any:
    torch.manual_seed(0)
    noise = torch.randn(work.latent)
    prompts = [[[torch.randn(work.text), {"pooled_output": torch.randn(1, 1280)}]] for _ in "+-"]
    settings = (work.steps, work.cfg, "euler", "simple", *prompts, torch.zeros_like(noise))
    return _comfy("sample").sample(model, noise, *settings, disable_pbar=True, seed=0)


def measure(name: str, backends: list[str]) -> str:
    work = WORKS[name]
    plain = build(work)
    models = {PLAIN: plain} | {each: AttnselBackend().patch(plain, each)[0] for each in backends}
    runs = {label: functools.partial(sample, model, work) for label, model in models.items()}
    latents = {label: run() for label, run in runs.items()}
    times, rows = timed(runs, least_rounds=7), []
    for label, latent in latents.items():
        difference = relative_error(latent, latents[PLAIN])
        (report,) = AttnselReport().show(models[label], None)["result"]
        figures = (f"{times[label].speed:.3f}", f"{times[label].ms / work.steps:.1f}")
        rows.append([label, *figures, f"{difference:.4f}", report.partition("\n")[0]])
    return table([f"{name} in ComfyUI", "Speed", "ms a step", "Difference", "The report"], rows)


def tables(options: argparse.Namespace) -> Iterator[str]:
    if options.comfyui is None:
        raise SystemExit("comfyui needs --comfyui, a checkout of ComfyUI.")
    sys.path.insert(0, str(options.comfyui))
    for name in options.models or WORKS:
        with torch.inference_mode():  # as ComfyUI runs its nodes
            text = measure(name, options.backends or ["auto", "fast"])
        _comfy("model_management").unload_all_models()
        yield text
