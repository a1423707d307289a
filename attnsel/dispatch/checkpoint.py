"""The rule that a checkpoint's recompute runs the plans of its forward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable

import torch

from attnsel.compat import checkpoint, names, selftest
from attnsel.core.errors import Rejection, unsupported
from attnsel.core.request import Request, Result
from attnsel.dispatch.caller import Caller
from attnsel.planning.plan import Plan
from attnsel.planning.policy import Policy

_LAYER_MODULE = "attnsel.routing.scope"  # where a layer's routed methods are entered


class _Log:
    """The calls of one checkpoint's forward, in order."""

    def __init__(self) -> None:
        self.calls: list[tuple[tuple[Hashable, Hashable], Plan]] = []
        self.callers: set[Caller] = set()
        """Kept alive for a compiled recompute, which finds its caller by id, even after a reset."""
        self._backward, self._next = -1, 0

    def take(self, signature: Hashable) -> Plan | None:
        """The next call like this. Compiled code recomputes only some, in an order of its own."""
        if self._backward != checkpoint.current_backward():
            self._backward, self._next = checkpoint.current_backward(), 0
        for step in range(len(self.calls)):
            index = (self._next + step) % len(self.calls)
            if self.calls[index][0] == signature:
                self._next = index + 1
                return self.calls[index][1]
        return None


_logs: weakref.WeakKeyDictionary[object, _Log] = weakref.WeakKeyDictionary()
_is_search_proven = False


def _prove_search() -> None:
    """Not before a checkpoint is met: the proof starts autograd's threads, which a fork minds."""
    global _is_search_proven
    if failure := selftest.recompute_failure():
        names.refuse(
            f"on torch {torch.__version__}, a checkpoint's recompute cannot be told from its "
            f"forward ({failure}), so gradients could be wrong.",
            f"Train without checkpoints or torch.compile. {names.UPGRADE}",
        )
    _is_search_proven = True


def enclosing_checkpoints() -> list[checkpoint.Checkpoint]:
    """Raises if there are some, and this torch does not let them be followed."""
    if not _is_search_proven and not checkpoint.is_any_on_stack():
        return []
    _prove_search()
    return [each for each in checkpoint.enclosing(_LAYER_MODULE) if each.kind != "custom op"]


def policy_in_force(caller: Caller, policy: Policy | None) -> Policy | None:
    """`policy`, or in a recompute the one that the layer had in the forward."""
    found = enclosing_checkpoints() if checkpoint.may_be_in_checkpoint() else []
    identity = found[-1].identity if found and found[-1].recomputing else None
    calls = _logs[identity].calls if identity in _logs else []
    return next((plan.policy for (module, _), plan in calls if module == caller.module), policy)


def _random_savepoint(device: torch.device) -> Callable[[], None]:
    if device.type == "cpu":
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    module = torch.get_device_module(device)
    return functools.partial(module.set_rng_state, module.get_rng_state(device), device)


class Checkpoints:
    """The checkpoints around one call."""

    def __init__(
        self, found: list[checkpoint.Checkpoint], caller: Caller, request: Request, opaque: str
    ) -> None:
        self._found, self._caller = found, caller
        form = opaque or (request.query.shape, request.key.shape, request.mask is None)
        # By module, since a `use_backend` inside the checkpoint makes a new caller each time.
        self._signature = (caller.module, form)
        self.recomputing = found[-1].recomputing
        self.reentrant = any(each.kind == "reentrant" and each.training for each in found)
        """The call is part of training, although its tensors may not show it."""

    @property
    def may_hide_gradients(self) -> bool:
        """In a reentrant checkpoint of frozen layers, nothing shows whether gradients are on."""
        layer = self._caller.module()
        return any(each.kind == "reentrant" for each in self._found) and bool(
            layer and layer.training
        )

    def forward_plan(self) -> Plan | None:
        """In a recompute, the plan on which the forward ran this call."""
        identity = self._found[-1].identity
        if not self.recomputing or identity is None:
            return None
        if not checkpoint.keeps_graph():
            self._caller.awaited.discard(identity)
        log = _logs.get(identity)
        return None if log is None else log.take(self._signature)

    @property
    def has_log(self) -> bool:
        """An autograd.Function with `setup_context` has nothing to keep a log by."""
        return self._found[-1].identity is not None

    def require_routable(self, policy: Policy, grad_enabled: bool) -> None:
        # Ring attention's own backward knows its layer.
        others = [each for each in self._found if not hasattr(each.identity, "stays_routed")]
        inside = [each for each in others if each.inside_layer]
        kinds = {each.kind for each in inside if each.training}
        if "reentrant" in kinds or ("non-reentrant" in kinds and grad_enabled):
            reason = (
                "attention is called inside a checkpointed function or an autograd.Function, "
                "whose backward would rerun it outside this layer, on another backend."
            )
            fix = "Checkpoint a module or one of its methods instead."
            rejection = Rejection(", ".join(policy.names), "training", reason, fix)
            raise unsupported([rejection], self._caller.name)

    def run(self, plan: Plan, request: Request) -> Result:
        """Run the plan, and note it for the recomputes to come."""
        forwards = [each for each in self._found if each.identity and not each.recomputing]
        undo = [checkpoint.savepoint(each) for each in forwards]
        if request.dropout_p and plan.policy.falls_through:
            undo.append(_random_savepoint(request.query.device))
        try:
            result = plan.run(request)
        except Exception:  # a recompute will not repeat a failed launch, nor what it saved or drew
            for each in undo:
                each()
            raise
        for forward in forwards:
            log = _logs.setdefault(forward.identity, _Log())
            log.calls.append((self._signature, plan))
            log.callers.add(self._caller)
            if forward.kind != "compiled" and forward.training:
                self._caller.awaited.add(forward.identity)
        return result
