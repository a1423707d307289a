"""Counting the calls in a compiled graph on the device, since a CUDA graph replays no Python."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from attnsel.compat import state
from attnsel.core.call import Measured
from attnsel.dispatch.tally import summed
from attnsel.planning.plan import Choice

_SLOTS = 256
OnDevice = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""A layer's count for each slot, the sum of each slot's verdicts, and the slots' numbers."""
Counters = dict[str, OnDevice]
_choices: list[Choice] = []
_numbers: dict[str, torch.Tensor] = {}
# They outlive a reset, since a CUDA graph is recorded again for each new address.
_of_module: weakref.WeakKeyDictionary[nn.Module, Counters] = weakref.WeakKeyDictionary()


def _fill(counters: Counters) -> Counters:
    for device in _numbers.keys() - counters.keys():
        with state.isolated():
            verdicts = torch.zeros(_SLOTS, 2, dtype=torch.float32, device=device)
            counters[device] = torch.zeros_like(_numbers[device]), verdicts, _numbers[device]
        for own in counters[device][:2]:
            state.mark_static(own, guard=False)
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


def add(counters: OnDevice, slot: int, measured: Measured | None) -> None:
    """All layers read the numbers, which lets the compiler fuse their additions into one kernel."""
    counts, verdicts, numbers = counters
    counts.add_(numbers == slot)
    if measured is not None and measured.verdicts is not None:
        new = torch.where((numbers == slot)[:, None], summed(measured.verdicts), 0.0)
        errors = torch.maximum(verdicts[:, 0], new[:, 0])
        verdicts.copy_(torch.stack([errors, verdicts[:, 1] + new[:, 1]], 1))


def take(counters: Counters) -> Iterator[tuple[Choice, int, torch.Tensor]]:
    """The counts and verdicts since they were last taken. This waits for the GPU."""
    for counts, verdicts, _ in counters.values():
        found = zip(_choices, counts.tolist(), verdicts.to("cpu", copy=True)[:, None], strict=False)
        yield from (each for each in found if each[1])
        counts.zero_()
        verdicts.zero_()
