"""Timing whole calls, taking turns so that no candidate gets a cooler card."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

_ROUNDS = 4
_T = TypeVar("_T")


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    wait_for(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait_for(device)
    return (time.perf_counter() - start) / repeats


def in_turns(candidates: Sequence[_T]) -> Iterator[_T]:
    """Each one four times, forwards and backwards."""
    for turn in range(_ROUNDS):
        yield from candidates[:: -1 if turn % 2 else 1]


def milliseconds(
    candidates: Mapping[str, Callable[[], object]], device: torch.device, seconds: float = 0.2
) -> dict[str, float]:
    """The median of four rounds, each of back-to-back calls for about `seconds`."""
    repeats = {}
    for name, run in candidates.items():
        run()
        repeats[name] = max(1, round(seconds / seconds_per_call(run, 2, device)))
    rounds: dict[str, list[float]] = {name: [] for name in candidates}
    for name in in_turns(list(candidates)):
        rounds[name].append(seconds_per_call(candidates[name], repeats[name], device))
    return {name: 1e3 * statistics.median(times) for name, times in rounds.items()}
