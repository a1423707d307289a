"""The worst head against float64 with the error budget on, and without it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.accuracy import Shape, Tensors, gaussian_inputs
from benchmarks.errors import hard_inputs
from benchmarks.errors.extreme_layers import HELD_OUT, TUNED_ON, head_errors
from benchmarks.shared.calls import DEVICE, Layer
from benchmarks.shared.peers import NO_BUDGET

_SHAPE = Shape(1, 8, 8192, 128, 8192)


def _results(attend: torch.nn.Module, tensors: Tensors, training: bool) -> list[torch.Tensor]:
    leaves = [x.detach().requires_grad_(training) for x in tensors]
    out = attend(*leaves)
    seeded = torch.Generator(out.device).manual_seed(1)
    gradient = torch.randn(out.shape, generator=seeded, device=out.device).bfloat16().to(out)
    return [out.detach(), *(torch.autograd.grad(out, leaves, gradient) if training else ())]


def _cell(backend: str, calls: list[tuple[Tensors, list[torch.Tensor]]]) -> str:
    """Training shows the worst of dq, dk and dv."""
    training, worst, redone = backend == "int8_train", [], 0
    for max_error in (NO_BUDGET, None):
        layer, errors = Layer(), []
        attnsel.set_backend(layer, backend, max_error=max_error)
        if training:  # as in a later step, since a first one with huge logits would train on math
            _results(layer, gaussian_inputs(Shape(1, 1, 64, 64, 64), torch.bfloat16, DEVICE), True)
        for tensors, expected in calls:
            pairs = list(zip(_results(layer, tensors, training), expected, strict=False))
            errors += [head_errors(*pair).max() for pair in pairs[training:]]
        worst.append(float(torch.stack(errors).max()))
        redone = sum(attnsel.report(layer).redone.values())
    return f"{worst[0]:.3f} > {worst[1]:.3f} ({redone})"


def _row(name: str, calls: list[Tensors], backends: list[str]) -> list[str]:
    wide = [
        (tensors, (tensors[0].double(), tensors[1].double(), tensors[2].double()))
        for tensors in calls
    ]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        pairs = [(tensors, _results(Layer(), exact, True)) for tensors, exact in wide]
    heads = sum(tensors[0].shape[:2].numel() for tensors in calls)
    return [name, str(heads), *(_cell(backend, pairs) for backend in backends)]


def tables(options: argparse.Namespace) -> Iterator[str]:
    names = ("int8_fp8", "int8_full", "sage", "kitchen", "int8_train")
    backends, rows = [name for name in names if not attnsel.check(name)], []
    for name, spoil in {"Gaussian": lambda *_: None, **TUNED_ON, **HELD_OUT}.items():
        tensors = gaussian_inputs(_SHAPE, torch.bfloat16, DEVICE)
        spoil(*tensors)
        rows.append(_row(name, [tensors], backends))
    yield table(["Input: unchecked > checked (heads redone)", "Heads", *backends], rows)
    models = torch.load(options.activations) if options.activations else hard_inputs.pretrained()
    calls = [(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE)) for q, k, v in models["dinov2-small"]]
    yield table(["Model", "Heads", *backends], [_row("dinov2-small", calls, backends)])
