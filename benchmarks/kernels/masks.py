"""Whole calls from a dense mask, beside compiled FlexAttention with its BlockMask ready."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.accuracy import Shape
from attnsel.planning.autotune import timing
from benchmarks.shared.calls import DEVICE, both_passes, inputs

WAN, FRAME, TEXT = Shape(1, 12, 32760, 128, 32760), 1560, 512
Predicate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
MASKS: dict[str, Predicate] = {
    "Block-causal": lambda q, k: k // (3 * FRAME) <= q // (3 * FRAME),
    "Near frames and the first": lambda q, k: ((q // FRAME - k // FRAME).abs() < 3) | (k < FRAME),
    "Packed samples": lambda q, k: q // 9000 == k // 9000,
    "Shots with shared text": lambda q, k: (q // 8190 == k // 8190) | (q < TEXT) | (k < TEXT),
    "Scattered": lambda q, k: (q * 7919 + k * k) % 13 < 7,
}


def _row(name: str, sees: Predicate, training: bool) -> list[str]:
    places, tensors = torch.arange(WAN.keys, device=DEVICE), inputs(WAN, training)
    mask = torch.cat([sees(rows[:, None], places) for rows in places.split(FRAME)])
    tiles = torch.compile(create_block_mask)(
        lambda b, h, q, k: sees(q, k), None, None, WAN.keys, WAN.keys, device=DEVICE
    )
    lossy = "fast_train" if training else "fast"
    contenders: dict[str, Callable[..., torch.Tensor]] = {
        "flex": functools.partial(torch.compile(flex_attention), block_mask=tiles),
        "sdpa": functools.partial(F.scaled_dot_product_attention, attn_mask=mask),
        "auto": functools.partial(attnsel.attention, attn_mask=mask),
        lossy: functools.partial(attnsel.attention, attn_mask=mask, backend=lossy),
    }
    calls = {n: functools.partial(both_passes, f, *tensors) for n, f in contenders.items()}
    flex, *others = timing.milliseconds(calls, DEVICE, rounds=6).values()
    return [name + ", training" * training, f"{flex:.2f}", *(f"{flex / ms:.2f}" for ms in others)]


def tables(options: argparse.Namespace) -> Iterator[str]:
    rows = [_row(name, sees, training=False) for name, sees in MASKS.items()]
    rows.append(_row("Block-causal", MASKS["Block-causal"], training=True))
    yield table(["Mask", "FlexAttention, ms", "SDPA's speed", "auto's", "fast's"], rows)
