"""Standing in for the forward of a kernel's pair, in a checkpoint's first pass and its recompute.

A kept output that met another call would be a wrong gradient. So it serves only the call at the
same position, on the same kernel, whose inputs have the same values. Comparing those waits for
the GPU, once in each recompute.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.call import Call, Result, Run
from attnsel.core.keeping import KeepOutputs
from attnsel.dispatch.keeping import fingerprint, host, worth
from attnsel.dispatch.record import Record
from attnsel.masks import convert
from attnsel.masks.segments import Segments
from attnsel.planning import autograd
from attnsel.planning.plan import Plan


class Kept(NamedTuple):
    form: Hashable
    fingerprint: torch.Tensor
    """Of the inputs, and of the output, which the model may since have changed in place."""
    out: Callable[[], torch.Tensor]
    lse: torch.Tensor | None
    state: Sequence[torch.Tensor]
    random_states: Sequence[torch.Tensor]
    """With dropout: before the kernel, and after it."""


class Missed(NamedTuple):
    reason: str
    is_hidden: bool = False
    """It ran unseen by a selective checkpoint, so its recompute must too."""


Entry = Kept | Missed


def _small_tensors(call: Call) -> list[torch.Tensor]:
    found = [] if call.mask is None else [convert.compact(call.mask)]
    if isinstance(call.structure, Segments):
        found += [call.structure.cu_seqlens_q, call.structure.cu_seqlens_k]
    return found


def _fingerprint(call: Call, out: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return fingerprint.fingerprint((*call.tensors, out), _small_tensors(call))


def _form(plan: Plan, call: Call) -> Hashable:
    """A backward may rely on the layouts that its forward had."""
    spec, tensors = plan.spec, (*call.tensors, *_small_tensors(call))
    options = (spec.causal, spec.scale, spec.dropout, spec.gives_lse, plan.choice.max_error)
    return _kernel_of(plan), options, *((x.shape, x.stride(), x.dtype, x.device) for x in tensors)


def _kernel_of(plan: Plan) -> str:
    return plan.candidate.label if plan.candidate else ""


class Keeper:
    """For one of the user's calls. Each kernel that it launches has an entry, in order."""

    def __init__(self, where: KeepOutputs, earlier: Sequence[Entry] | None) -> None:
        """`earlier` are the first pass's, in a recompute."""
        self._where, self._earlier = where, earlier
        self.entries: list[Entry] = []
        """For the recomputes to come."""
        self._reasons: list[str] = []

    def run(self, plan: Plan, call: Call) -> Result:
        seen = len(self.entries)
        outer = autograd.this_thread.forward
        autograd.this_thread.forward = functools.partial(self._forward, plan)
        try:
            return plan.run(call)
        finally:
            autograd.this_thread.forward = outer
            if len(self.entries) == seen:
                self._reasons.append(
                    f"{plan.choice.backend} has no backward to call by itself here"
                )

    def count(self, record: Record) -> None:
        """Once the call has run, or a checkpoint has stopped it early."""
        if self._earlier is not None:
            record.recomputes[next(iter(self._reasons), "")] += 1

    def _forward(self, plan: Plan, forward: Run, call: Call) -> Result:
        if self._earlier is None:
            return self._keep(plan, forward, call)
        entries = self._earlier[len(self.entries) :]
        self.entries.append(entry := entries[0] if entries else Missed("it had no first pass"))
        if isinstance(entry, Kept):
            with state.without_dispatch_modes():
                if result := _reused(entry, plan, call):
                    return result
            entry = Missed("it was not the call of the first pass", is_hidden=True)
        self._reasons.append(entry.reason)
        if entry.reason == worth.UNMEASURED:
            worth.measure(_kernel_of(plan), forward, call, plan.spec.dropout > 0)
        with state.without_dispatch_modes() if entry.is_hidden else contextlib.nullcontext():
            return forward(call)

    def _keep(self, plan: Plan, forward: Run, call: Call) -> Result:
        device, random_states = call.query.device, []
        is_large = any(x.numel() > fingerprint.MOST_ELEMENTS for x in _small_tensors(call))
        reason = "its mask is large" * is_large or "it was in a CUDA graph" * state.is_capturing(
            device
        )
        if reason := reason or worth.why_not_keep(self._where, _kernel_of(plan), call):
            self.entries.append(Missed(reason))
            return forward(call)
        with state.without_dispatch_modes():
            random_states += [state.random_state(device)] if plan.spec.dropout else []
            result = forward(call)
            random_states += [state.random_state(device)] if plan.spec.dropout else []
            out = result.out.detach()
            fetch = out.detach if self._where == "device" else host.sent_to_host(out)
            if fetch is None:
                self.entries.append(Missed("no pinned memory was left", is_hidden=True))
                return result
            lse = None if result.lse is None else result.lse.detach()
            facts = (_form(plan, call), _fingerprint(call, out), fetch, lse, result.state)
            self.entries.append(Kept(*facts, random_states))
        return result


def _reused(kept: Kept, plan: Plan, call: Call) -> Result | None:
    device = call.query.device
    if kept.form != _form(plan, call):
        return None
    if kept.random_states and not torch.equal(kept.random_states[0], state.random_state(device)):
        return None
    out = kept.out()
    if not torch.equal(kept.fingerprint, _fingerprint(call, out)):
        return None
    if kept.random_states:  # later draws must find the generator where the kernel left it
        state.set_random_state(device, kept.random_states[1])
    return Result(out, None if kept.lse is None else kept.lse.detach(), kept.state)
