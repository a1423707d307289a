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
from attnsel.diagnose.accuracy import Shape, Tensors
from attnsel.planning.autotune import timing
from benchmarks.shared.calls import DEVICE, both_passes, extra_bytes, inputs
from benchmarks.shared.peers import Attention

WAN, FRAME, TEXT = Shape(1, 12, 32760, 128, 32760), 1560, 512
SMALL = (Shape(1, 24, 4608, 128, 4608), Shape(2, 24, 1024, 128, 1024))
Predicate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
MASKS: dict[str, Predicate] = {
    "Block-causal": lambda q, k: k // (3 * FRAME) <= q // (3 * FRAME),
    "Near frames and the first": lambda q, k: ((q // FRAME - k // FRAME).abs() < 3) | (k < FRAME),
    "Packed samples": lambda q, k: q // 9000 == k // 9000,
    "Shots with shared text": lambda q, k: (q // 8190 == k // 8190) | (q < TEXT) | (k < TEXT),
}


def _measure(contenders: dict[str, Attention], tensors: Tensors) -> list[str]:
    """The first one's time, the others' speeds, and the last two's extra memory."""
    calls = {n: functools.partial(both_passes, f, *tensors) for n, f in contenders.items()}
    first, *others = timing.milliseconds(calls, DEVICE, rounds=6).values()
    with torch.set_grad_enabled(tensors[0].requires_grad):
        sizes = [
            extra_bytes(functools.partial(f, *tensors)) for f in list(contenders.values())[-2:]
        ]
    memory = ", ".join(f"{size / 2**20:.0f}" for size in sizes)
    return [f"{first:.3f}", *(f"{first / ms:.2f}" for ms in others), memory]


def _with(mask: torch.Tensor, training: bool = False) -> dict[str, Attention]:
    names = ("auto", "fast_train" if training else "fast")
    ours = {x: functools.partial(attnsel.attention, attn_mask=mask, backend=x) for x in names}
    return {"sdpa": functools.partial(F.scaled_dot_product_attention, attn_mask=mask), **ours}


def _dense(sees: Predicate, length: int = WAN.keys) -> torch.Tensor:
    places = torch.arange(length, device=DEVICE)
    return torch.cat([sees(rows[:, None], places) for rows in places.split(FRAME)])


def _beside_flex(name: str, training: bool) -> list[str]:
    sees = MASKS[name]
    tiles = create_block_mask(lambda b, h, q, k: sees(q, k), None, None, WAN.keys, WAN.keys, DEVICE)
    flex = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=tiles)
    contenders: dict[str, Attention] = {"flex": flex, **_with(_dense(sees), training)}
    return [name + ", training" * training, *_measure(contenders, inputs(WAN, training))]


def _beside_sdpa() -> Iterator[list[str]]:
    def chunks(shape: Shape) -> tuple[Shape, torch.Tensor]:
        return shape, _dense(lambda q, k: k // 256 <= q // 256, shape.keys)

    bias = torch.randn(1, 1, 1, WAN.keys, device=DEVICE).bfloat16()
    work = {
        "A bias on 512 keys": (WAN, bias * (torch.arange(WAN.keys, device=DEVICE) < TEXT)),
        "A bias on every key": (WAN, bias),
        "Random": (WAN, _dense(lambda q, k: torch.rand(len(q), len(k), device=DEVICE) < 0.5)),
        **{f"Block-causal, {shape}": chunks(shape) for shape in SMALL},
    }
    return ([name, *_measure(_with(mask), inputs(shape))] for name, (shape, mask) in work.items())


def tables(options: argparse.Namespace) -> Iterator[str]:
    ours = ["auto's", "fast's", "Their extra MiB"]
    headings = ["Mask", "Flex, ms", "SDPA's speed", *ours]
    yield table(headings, [_beside_flex(name, False) for name in MASKS])
    yield table(["Mask", "SDPA, ms", *ours], list(_beside_sdpa()))
    yield table(headings, [_beside_flex("Block-causal", True)])
