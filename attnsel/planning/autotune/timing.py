"""Timing whole calls, taking turns so that no candidate gets a cooler GPU."""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from attnsel.compat import state

_T = TypeVar("_T")
_MOST_QUEUED, _LONGEST_WAIT = 16, 0.005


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


def gpu_seconds_per_call(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Without the host's time: the calls queue up behind a kernel that waits."""
    repeats = min(repeats, _MOST_QUEUED)
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    state.keep_gpu_busy(min(2 * repeats * seconds_per_call(run, repeats, device), _LONGEST_WAIT))
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    wait_for(device)
    return start.elapsed_time(end) / 1e3 / repeats


def in_turns(candidates: Sequence[_T], rounds: int = 4) -> Iterator[_T]:
    """In a new order each round: a GPU's clock depends on what has just run."""
    shuffler = random.Random(0)
    for _ in range(rounds):
        yield from shuffler.sample(candidates, len(candidates))


def milliseconds(
    candidates: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 12
) -> dict[str, float]:
    """The median of the rounds, each of back-to-back calls for about 30 ms."""
    rough = {}
    for name, run in candidates.items():
        run()
        rough[name] = seconds_per_call(run, 1, device)
    repeats = {name: max(1, round(0.03 / seconds)) for name, seconds in rough.items()}
    times: dict[str, list[float]] = {name: [] for name in candidates}
    slow = min(rough.values(), default=0) > 0.05  # such calls vary little
    for name in in_turns(list(candidates), 4 if slow else rounds):
        times[name].append(seconds_per_call(candidates[name], repeats[name], device))
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """A backward inside the user's forward, which saves nothing into their checkpoints."""
    with (
        state.autograd_inside_op(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        # The device's backward thread may itself be waiting for us.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
