"""The forward and backward of a LoRA step with checkpoints."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.steps import models
from benchmarks.steps.contest import contest, copies_of


def measure(name: str, backends: list[str]) -> str:
    def step(model: Any) -> torch.Tensor:
        output: torch.Tensor = model(**inputs, return_dict=False)[0]
        torch.autograd.backward(output.float().square().mean())
        return output.detach()

    model, inputs = models.build(models.MODELS[name])
    models.add_lora(model, 32)
    return contest(f"{name} LoRA", copies_of(model, backends, training=True), step)


def tables(options: argparse.Namespace) -> Iterator[str]:
    for name in options.models or ["sdxl", "wan"]:
        yield measure(name, options.backends or ["auto", "fast_train"])
