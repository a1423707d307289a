"""One sampling step, eager or compiled."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch

from benchmarks.steps import models
from benchmarks.steps.contest import contest, copies_of


@torch.no_grad()
def measure(name: str, backends: list[str], mode: str | None) -> str:
    model, inputs = models.build(models.MODELS[name])
    copies = copies_of(model, backends, training=False)
    for each in copies.values() if mode else ():
        each.compile(mode=mode, fullgraph=True)
    return contest(name, copies, lambda model: model(**inputs, return_dict=False)[0])


def tables(options: argparse.Namespace) -> Iterator[str]:
    for name in options.models or models.MODELS:
        yield measure(name, options.backends or ["auto", "fast"], options.compile)
