"""Counting the calls in a compiled graph on the device, since a CUDA graph replays no Python."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from attnsel.compat import state
from attnsel.planning.plan import Choice

_SLOTS = 256
Counters = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""By device: a layer's count for each slot, and the slots' numbers."""
_choices: list[Choice] = []
_numbers: dict[str, torch.Tensor] = {}
# They outlive a reset, since a CUDA graph is recorded again for each new address.
_of_module: weakref.WeakKeyDictionary[nn.Module, Counters] = weakref.WeakKeyDictionary()


def _fill(counters: Counters) -> Counters:
    for device in _numbers.keys() - counters.keys():
        with state.isolated():
            counters[device] = torch.zeros_like(_numbers[device]), _numbers[device]
        state.mark_static(counters[device][0], guard=False)
    return counters


def counters_of(module: nn.Module) -> Counters:
    return _fill(_of_module.setdefault(module, {}))


@torch.compiler.assume_constant_result
def start_counting_on(device: str) -> None:
    """For every layer at once, as identical blocks share the code that is being compiled."""
    if device not in _numbers:
        with state.isolated():
            _numbers[device] = torch.arange(_SLOTS, device=device)
        state.mark_static(_numbers[device], guard=False)
        for counters in list(_of_module.values()):
            _fill(counters)


def slot_of(choice: Choice) -> int | None:
    """None when all are taken."""
    if choice not in _choices and len(_choices) < _SLOTS:
        _choices.append(choice)
    return _choices.index(choice) if choice in _choices else None


def add_one(counts: torch.Tensor, numbers: torch.Tensor, slot: int) -> None:
    """All layers read `numbers`, which lets the compiler fuse their additions into one kernel."""
    counts.add_(numbers == slot)


def take(counters: Counters) -> Iterator[tuple[Choice, int]]:
    """The counts since they were last taken. This waits for the GPU."""
    for counts, _ in counters.values():
        yield from (each for each in zip(_choices, counts.tolist(), strict=False) if each[1])
        counts.zero_()
