"""Remembering the calls that need no adapting, so that their like go straight to the kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import autocast_dtype
from attnsel.core import masks, torch_private
from attnsel.core.inputs import Arguments, Inputs
from attnsel.dispatch.adapt import run_adapted
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice


class Shortcut(NamedTuple):
    choice: Choice
    kernel: Callable[[Inputs], torch.Tensor]
    scale: float


known: dict[Hashable, Shortcut | None] = {}
"""None for a call that is known to need adapting."""
_MOST = 4096


def signature(policy: Policy, arguments: Arguments, context: Hashable) -> Hashable:
    """Everything that dispatch looks at, or None if it may look at values."""
    mask = arguments.attn_mask
    tensors = arguments[: 3 if mask is None else 4]
    if any(type(x) is not torch.Tensor for x in tensors) or torch_private.is_transforming():
        return None
    if mask is not None and (mask.dim() != 4 or not masks.is_padding_by_shape(mask)):
        return None
    query = arguments.query
    return (
        policy,
        registry.revision,
        arguments[4:],
        context,
        torch.is_grad_enabled(),
        autocast_dtype("cuda" if query.is_cuda else query.device.type),
        torch_private.wants_repeatable_results(),
        torch_private.sdpa_switches(),
        *[
            (x.shape, x.stride(), x.storage_offset() % 8, x.dtype, x.device, x.requires_grad)
            for x in arguments[:4]
            if isinstance(x, torch.Tensor)
        ],
    )


class _Reached(Exception):
    pass


def _stop(inputs: Inputs) -> torch.Tensor:
    raise _Reached(inputs)


def _reaches_kernel_as_it_is(choice: Choice, arguments: Arguments, inputs: Inputs) -> bool:
    assert choice.kernel is not None
    if not all(map(operator.is_, inputs[:4], arguments[:4])):
        return False
    try:
        with torch.no_grad(), torch_private.without_dispatch_modes():
            run_adapted(replace(choice.kernel, run=_stop), inputs)
    except _Reached as reached:
        return all(map(operator.is_, reached.args[0][:4], arguments[:4]))
    return False


def _without_autocast(kernel: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> torch.Tensor:
    with torch_private.without_autocast():
        return kernel(inputs)


def remember(
    key: Hashable, choice: Choice, arguments: Arguments, inputs: Inputs, autocast: bool
) -> None:
    """For a call whose tensors needed no cast."""
    assert choice.kernel is not None
    if key in known:
        return
    if len(known) >= _MOST:
        known.clear()
    direct = _reaches_kernel_as_it_is(choice, arguments, inputs)
    run = choice.kernel.run
    kernel = functools.partial(_without_autocast, run) if autocast else run
    known[key] = Shortcut(choice, kernel, inputs.scale) if direct else None
