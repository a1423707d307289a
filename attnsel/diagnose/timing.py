"""Timing whole calls, taking turns so that no candidate gets a cooler card."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_ROUNDS = 4


def _seconds_per_call(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize()

    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def milliseconds(
    candidates: Mapping[str, Callable[[], object]], device: torch.device, seconds: float = 0.2
) -> dict[str, float]:
    """The median of four rounds, each of back-to-back calls for about `seconds`."""
    repeats = {}
    for name, run in candidates.items():
        run()
        repeats[name] = max(1, round(seconds / _seconds_per_call(run, 2, device)))
    rounds: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(_ROUNDS):
        for name in list(candidates)[:: -1 if turn % 2 else 1]:
            rounds[name].append(_seconds_per_call(candidates[name], repeats[name], device))
    return {name: 1e3 * statistics.median(times) for name, times in rounds.items()}
