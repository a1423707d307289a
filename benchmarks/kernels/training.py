"""int8_train beside its peers: two forwards and a backward, as under a checkpoint."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared import peers
from benchmarks.shared.calls import DEVICE, both_passes, inputs

OURS = functools.partial(attnsel.attention, backend="int8_train")


def _step(
    attention: peers.Attention, tensors: accuracy.Tensors, masks: Iterator[list[torch.Tensor]]
) -> None:
    mask = next(masks)
    attention(*tensors, *mask)
    both_passes(attention, *tensors, *mask)


def calls(name: str) -> dict[str, float]:
    is_padded = name == "captions"
    shape = parse_shape("2x24x4608x128" if is_padded else name)
    tensors = inputs(shape, training=True)
    exact = {n: f for n, f in peers.candidates().items() if n in peers.EXACT}
    functions: dict[str, peers.Attention] = {
        **exact,
        "flash": peers.without_cudnn,
        "fast_train": functools.partial(attnsel.attention, backend="fast_train"),
        "int8_train": OURS,
    }
    masks: list[list[torch.Tensor]] = [[]]
    if is_padded:
        functions = {"sdpa": F.scaled_dot_product_attention, "int8_train": OURS}
        keys = torch.arange(shape.keys, device=DEVICE)
        lengths = torch.randint(8, 512, (200, 2, 1, 1, 1), device=DEVICE)
        masks = [[(keys < each) | (keys >= 512)] for each in lengths]
    steps = {
        label: functools.partial(_step, function, tensors, itertools.cycle(masks))
        for label, function in functions.items()
    }
    return timing.milliseconds(steps, DEVICE)


def tables(options: argparse.Namespace) -> Iterator[str]:
    rows = []
    for name in options.shapes or ["wan-480p", "cogvideox", "flux", "captions"]:
        *others, (_, ours) = calls(name).items()
        ratios = ", ".join(f"{ms / ours:.2f} x {label}" for label, ms in others)
        rows.append([name, f"{ours:.2f}", ratios])
    yield table(["Work", "int8_train, ms", "Speed"], rows)
