"""What the error budget costs when heads miss it, and a long call's peak memory."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared import peers
from benchmarks.shared.calls import DEVICE, extra_bytes, inputs

_HEADS = 24


def _time(bad_heads: int, gain: int) -> list[str]:
    tensors = inputs(parse_shape(f"1x{_HEADS}x32760x128"))
    tensors[0][:, :bad_heads] *= gain
    functions = {name: peers.candidates()[name] for name in ("cudnn", "int8_fp8")}
    calls = {name: functools.partial(each, *tensors) for name, each in functions.items()}
    exact, ours = timing.milliseconds(calls, DEVICE, rounds=6).values()
    return [f"{bad_heads} of {_HEADS}", f"x {gain}", f"{ours:.2f}", f"{exact / ours:.2f}"]


def tables(options: argparse.Namespace) -> Iterator[str]:
    rows = [_time(*each) for each in ((0, 1), (1, 100), (1, 20), (_HEADS, 100), (_HEADS, 20))]
    yield table(["Bad heads", "Their logits", "int8_fp8, ms", "x cuDNN"], rows)
    tensors, rows = inputs(parse_shape("wan-720p")), []
    for backend in (*peers.OURS, "sparse"):
        call = functools.partial(attnsel.attention, *tensors, backend=backend)
        call()
        rows.append([backend, f"{1 + extra_bytes(call) / tensors[0].nbytes:.2f}"])
    yield table(["Wan 720p", "Peak above the inputs, in q's size"], rows)
