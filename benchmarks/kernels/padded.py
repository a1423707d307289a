"""Padded calls under `auto`, beside default SDPA with and without torch's preference for cuDNN."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.accuracy import Shape
from attnsel.planning.autotune import timing
from benchmarks.shared import peers
from benchmarks.shared.calls import DEVICE, both_passes, inputs

VIDEO, IMAGE = Shape(1, 24, 33016, 128, 33016), Shape(2, 24, 4608, 128, 4608)
TEXT = 512
CONTENDERS: dict[str, peers.Attention] = {
    "auto": attnsel.attention,
    "default": F.scaled_dot_product_attention,
    "without cuDNN": peers.without_cudnn,
}


def _mask(shape: Shape, *hidden: slice) -> torch.Tensor:
    mask = torch.ones(shape.batch, 1, 1, shape.keys, dtype=torch.bool)
    for sample, keys in zip(mask, hidden, strict=True):
        sample[..., keys] = False
    return mask.to(DEVICE)


def one_mask(shape: Shape, hidden: slice, training: bool) -> dict[str, float]:
    tensors, mask = inputs(shape, training), _mask(shape, *[hidden] * shape.batch)
    calls = {
        name: functools.partial(both_passes, f, *tensors, mask) for name, f in CONTENDERS.items()
    }
    return timing.milliseconds(calls, DEVICE, rounds=8)


def new_captions(layers: int, steps: int = 200) -> dict[str, float]:
    """Each step has a new mask, which its `layers` calls share. No two captions are as long."""
    tensors = inputs(IMAGE, training=True)
    lengths = (
        torch.randperm(TEXT - 8, generator=torch.Generator().manual_seed(layers)) + 4
    ).tolist()
    pairs = zip(lengths[::2], lengths[1::2], strict=True)
    masks = [_mask(IMAGE, *(slice(length, TEXT) for length in pair)) for pair in pairs]

    def run(function: peers.Attention, part: list[torch.Tensor]) -> None:
        for mask in part:
            for _ in range(layers):
                both_passes(function, *tensors, mask)

    for function in CONTENDERS.values():  # measuring, and the one plan that serves every mask
        run(function, masks[-2:])
    total = dict.fromkeys(CONTENDERS, 0.0)
    for start in range(0, steps, 20):
        for name, function in CONTENDERS.items():
            # That kernel takes as long with any mask, so a tenth of the steps stands for all.
            part = masks[start : start + (2 if name == "without cuDNN" else 20)]
            seconds = timing.seconds_per_call(functools.partial(run, function, part), 1, DEVICE)
            total[name] += seconds * 20 / len(part)
    return {name: 1e3 * seconds / steps / layers for name, seconds in total.items()}


def tables(options: argparse.Namespace) -> Iterator[str]:
    end, hole = slice(-200, None), slice(TEXT - 400, TEXT)
    work: dict[str, Callable[[], dict[str, float]]] = {
        f"{VIDEO}, 200 keys padded, forward": lambda: one_mask(VIDEO, end, False),
        f"{VIDEO}, 200 keys padded, training": lambda: one_mask(VIDEO, end, True),
        f"{IMAGE}, hole of 400 keys, training": lambda: one_mask(IMAGE, hole, True),
        f"{IMAGE}, new captions, 1 call a step": lambda: new_captions(1),
        f"{IMAGE}, new captions, 4 calls a step": lambda: new_captions(4),
    }
    rows = []
    for title, measure in work.items():
        auto, *others = measure().values()
        rows.append([title, f"{auto:.2f}", *(f"{ms / auto:.3f} ({ms:.2f} ms)" for ms in others)])
    headings = ["Work", "auto, ms", "x default", "x without cuDNN"]
    yield table(headings, rows)
