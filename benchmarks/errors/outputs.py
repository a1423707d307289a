"""Relative L2 error against float64 on hard inputs with no budget, beside the lossy peers'."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch

from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from attnsel.diagnose.accuracy import Tensors
from benchmarks.errors import hard_inputs
from benchmarks.shared import peers


def _error(function: peers.Attention, tensors: Tensors) -> float:
    """Absolute where the right answer is zero."""
    query, key, value = (tensor.cuda() for tensor in tensors)
    scores = query.double() @ key.double().mT * query.shape[-1] ** -0.5
    expected = scores.softmax(-1) @ value.double()
    return relative_error(function(query, key, value), expected)


def _row(name: str, calls: list[Tensors]) -> list[str]:
    head_dim = calls[0][0].shape[-1]
    return [name, str(head_dim)] + [
        "refused"
        if label == "sage" and head_dim > 128
        else f"{torch.tensor([_error(function, call) for call in calls]).max():.4f}"
        for label, function in peers.candidates(peers.NO_BUDGET).items()
        if label not in peers.EXACT
    ]


def tables(options: argparse.Namespace) -> Iterator[str]:
    headings = ["Input", "Head dim", *(x for x in peers.candidates() if x not in peers.EXACT)]
    inputs = (
        each for dim in (128, 64) for each in hard_inputs.synthetic(dim, torch.device("cuda"))
    )
    yield table(headings, [_row(name, [tensors]) for name, tensors in inputs])
    models = torch.load(options.activations) if options.activations else hard_inputs.pretrained()
    yield table(headings, [_row(f"{name}, worst layer", calls) for name, calls in models.items()])
