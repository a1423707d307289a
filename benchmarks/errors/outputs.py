"""Relative L2 error against float64 on hard inputs, beside the lossy peers'."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch

from attnsel.core.text import table
from attnsel.diagnose.accuracy import Tensors
from benchmarks.errors import hard_inputs
from benchmarks.shared import peers


def _error(function: peers.Attention, tensors: Tensors) -> float:
    """Absolute where the right answer is zero."""
    query, key, value = (tensor.cuda() for tensor in tensors)
    scores = query.double() @ key.double().mT * query.shape[-1] ** -0.5
    expected = scores.softmax(-1) @ value.double()
    return float((function(query, key, value) - expected).norm() / (expected.norm() or 1))


def _row(name: str, calls: list[Tensors]) -> list[str]:
    head_dim = calls[0][0].shape[-1]
    return [name, str(head_dim)] + [
        "refused"
        if label == "sage" and head_dim > 128
        else f"{torch.tensor([_error(function, call) for call in calls]).max():.4f}"
        for label, function in peers.candidates().items()
        if label not in peers.EXACT
    ]


def tables(options: argparse.Namespace) -> Iterator[str]:
    models = torch.load(options.activations) if options.activations else hard_inputs.pretrained()
    rows = [_row(f"{name}, worst layer", calls) for name, calls in models.items()]
    for head_dim in (128, 64):
        inputs = hard_inputs.synthetic(head_dim, torch.device("cuda"))
        rows += [_row(name, [tensors]) for name, tensors in inputs]
    kernels = [label for label in peers.candidates() if label not in peers.EXACT]
    yield table(["Input", "Head dim", *kernels], rows)
