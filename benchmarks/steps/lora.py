"""The forward and backward of a LoRA step."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.steps import models
from benchmarks.steps.contest import contest, copies_of


def measure(name: str, backends: list[str], checkpoints: bool) -> str:
    def step(model: Any) -> torch.Tensor:
        output: torch.Tensor = model(**inputs, return_dict=False)[0]
        torch.autograd.backward(output.float().square().mean())
        return output.detach()

    model, inputs = models.build(models.MODELS[name])
    models.add_lora(model, 32)
    if checkpoints:
        model.enable_gradient_checkpointing()
    return contest(
        f"{name} LoRA" + ", checkpointed" * checkpoints,
        copies_of(model, backends, training=True),
        step,
    )


def tables(options: argparse.Namespace) -> Iterator[str]:
    for name in options.models or ["sdxl"]:
        backends = options.backends or ["auto", "fast_train"]
        yield measure(name, backends, options.checkpoints)
