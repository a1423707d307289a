"""The rule that a checkpoint's recompute runs the plans of its forward."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from attnsel.compat import checkpoint, names, selftest
from attnsel.core.call import Call, Options
from attnsel.core.errors import Rejection, unsupported
from attnsel.core.keeping import KeepOutputs
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.keeping.keeper import Entry, Keeper
from attnsel.planning.plan import Plan
from attnsel.planning.policy import Policy


class Forward(NamedTuple):
    """How one of the user's calls ran."""

    policy: Policy | None
    is_early: bool
    has_huge_logits: bool
    plans: tuple[Plan, ...]
    """Of its parts, in order. Most calls have one."""


class _Log:
    """The calls of one checkpoint's forward, in order."""

    def __init__(self) -> None:
        self.calls: list[tuple[Hashable, Policy | None, Forward]] = []
        """Each call's form, any backend that was named in place, and how it ran."""
        self.callers: set[Caller] = set()
        """Kept alive for a compiled recompute, which finds its caller by id, even after a reset."""
        self.outputs: dict[int, Sequence[Entry]] = {}
        """What was kept of each call, by its position."""
        self._backward, self._next = -1, 0

    def take(self, form: Hashable, named: Policy | None) -> int | None:
        """Where the next such call is. A recompute may skip some, and compiled code reorders."""
        if self._backward != checkpoint.current_backward():
            self._backward, self._next = checkpoint.current_backward(), 0
        order = [*range(self._next, len(self.calls)), *range(self._next)]
        alike = [index for index in order if self.calls[index][0] == form]
        if not alike:
            return None
        index: int = next((each for each in alike if self.calls[each][1] is named), alike[0])
        self._next = index + 1
        return index


_logs: weakref.WeakKeyDictionary[object, _Log] = weakref.WeakKeyDictionary()
_is_search_proven = False


def enclosing_checkpoints() -> list[checkpoint.Checkpoint]:
    """Raises if there are some, and this torch does not let them be followed."""
    global _is_search_proven
    if not _is_search_proven:
        # Not before one is met: the proof starts autograd's threads, which a fork minds.
        if not checkpoint.is_any_on_stack():
            return []
        if failure := selftest.recompute_failure():
            names.refuse(
                f"on torch {torch.__version__}, a checkpoint's recompute cannot be told from its "
                f"forward ({failure}), so gradients could be wrong.",
                f"Train without checkpoints or torch.compile. {names.UPGRADE}",
            )
        _is_search_proven = True
    return checkpoint.enclosing()


class Checkpoints:
    """The checkpoints around one call."""

    def __init__(
        self,
        found: list[checkpoint.Checkpoint],
        caller: Caller,
        policy: Policy | None,
        form: Hashable,
    ) -> None:
        self._found, self._caller, self._form = found, caller, form
        self._outputs: Sequence[Entry] = ()
        self._named = policy if caller.chooses_in_place else None
        self.forwards = [each for each in found if each.identity and not each.recomputing]
        self.recomputing = found[-1].recomputing
        self.has_log = found[-1].identity is not None
        """An autograd.Function with `setup_context` has nothing to keep a log by."""
        reentrant = [each for each in found if each.kind == "reentrant"]
        self.reentrant = any(each.training for each in reentrant)
        """The call is part of training, although its tensors may not show it."""
        self.may_hide_gradients = bool(reentrant) and getattr(caller.module(), "training", False)
        """In a reentrant checkpoint of frozen layers, nothing shows whether gradients are on."""

    def forward(self) -> Forward | None:
        """In a recompute, how the forward ran this call."""
        identity = self._found[-1].identity
        if identity is None:
            return None
        if not checkpoint.keeps_graph():
            self._caller.awaited.discard(identity)
        log, self._caller.record.is_checkpointed = _logs.get(identity), True
        index = None if log is None else log.take(self._form, self._named)
        if log is None or index is None:
            return None
        self._caller.is_recomputed_when_compiled |= self._found[-1].kind == "compiled"
        self._outputs = (log.outputs.get if checkpoint.keeps_graph() else log.outputs.pop)(
            index, ()
        )
        return log.calls[index][2]

    def _keeping(self) -> list[checkpoint.Checkpoint]:
        """Those that will recompute. Only some compiled graphs do, as their earlier steps show."""
        training = [each for each in self.forwards if each.training]
        is_compiled_too = self._caller.is_recomputed_when_compiled
        return [each for each in training if each.kind != "compiled" or is_compiled_too]

    def keeper(self, where: KeepOutputs) -> Keeper | None:
        if self.recomputing:
            return Keeper(where, self._outputs)
        return Keeper(where, None) if self._keeping() else None

    def require_routable(self, policy: Policy, grad_enabled: bool) -> None:
        kinds = {each.kind for each in self._found if each.inside_layer and each.training}
        if "reentrant" in kinds or ("non-reentrant" in kinds and grad_enabled):
            reason = (
                "attention is called inside a checkpointed function or an autograd.Function, "
                "whose backward would rerun it outside this layer, on another backend."
            )
            fix = "Checkpoint a module or one of its methods instead."
            rejection = Rejection(", ".join(policy.names), "training", reason, fix)
            raise unsupported([rejection], self._caller.name)

    def note(self, forward: Forward, keeper: Keeper | None) -> None:
        """For the recomputes to come."""
        for each in self.forwards:
            log = _logs.get(each.identity) or _logs.setdefault(each.identity, _Log())
            if keeper is not None and each in self._keeping():
                log.outputs[len(log.calls)] = keeper.entries
            log.calls.append((self._form, self._named, forward))
            log.callers.add(self._caller)
            if each.kind != "compiled" and each.training:
                self._caller.awaited.add(each.identity)


def form_of(call: Call, options: Options, caller: Caller, opaque: str) -> Hashable:
    """What a call and its recompute share. A `use_backend` makes a new caller for the module."""
    shapes = opaque or (call.query.shape, call.key.shape, call.mask is None)
    return (
        caller.module,
        shapes,
        options._replace(keeps_lse=False) if options.keeps_lse else options,
    )
