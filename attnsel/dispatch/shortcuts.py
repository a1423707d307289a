"""Remembering the calls that needed no adapting, so that their like go straight to the kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import autocast_dtype
from attnsel.core import masks
from attnsel.core.backend import Kernel
from attnsel.core.inputs import Arguments, Inputs
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice

Shortcut = tuple[Choice, Callable[[Inputs], torch.Tensor], float]  # the last is the scale
known: dict[Hashable, Shortcut] = {}
_MOST = 4096


def signature(policy: Policy, arguments: Arguments, training: bool) -> Hashable:
    """Everything that dispatch looks at, or None if it may look at values or under autocast."""
    mask = arguments.attn_mask
    tensors = arguments[: 3 if mask is None else 4]
    if any(type(x) is not torch.Tensor for x in tensors):
        return None
    if mask is not None and (
        mask.dim() != 4
        or not masks.is_padding_by_shape(mask)
        or policy.mask is False
        or arguments.is_causal
    ):
        return None
    if autocast_dtype(arguments.query.device.type) is not None:
        return None
    return (
        policy,
        registry.revision,
        arguments[4:],
        training,
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        *[
            (x.shape, x.stride(), x.storage_offset() % 8, x.dtype, x.device, x.requires_grad)
            for x in arguments[:4]
            if isinstance(x, torch.Tensor)
        ],
    )


def remember(key: Hashable, shortcut: Shortcut) -> None:
    if len(known) >= _MOST:
        known.clear()
    known[key] = shortcut


class Watcher:
    """Sees whether a kernel was given the caller's own tensors, and gave the caller's result."""

    def __init__(self, kernel: Kernel) -> None:
        calls: list[tuple[Inputs, torch.Tensor]] = []

        def run(inputs: Inputs) -> torch.Tensor:
            calls.append((inputs, kernel.run(inputs)))
            return calls[-1][1]

        self._calls, self.kernel = calls, replace(kernel, run=run)

    def saw_only(self, arguments: Arguments, output: torch.Tensor) -> bool:
        if len(self._calls) != 1:
            return False
        inputs, result = self._calls[0]
        return result is output and all(map(operator.is_, inputs[:4], arguments[:4]))
