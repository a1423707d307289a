"""What surrounds one of the user's calls: training, checkpoints, tracers and the run's progress."""

from __future__ import annotations

from typing import Protocol

import torch

from attnsel.compat import checkpoint, state
from attnsel.core.call import Call, Options, Result
from attnsel.core.spec import FAKE, HIGHER_ORDER, TRANSFORM
from attnsel.dispatch.caller import NO_LAYER, Caller
from attnsel.dispatch.checkpoint import Checkpoints, Forward, enclosing_checkpoints, form_of
from attnsel.dispatch.keeping.keeper import Keeper
from attnsel.dispatch.progress import progress_now
from attnsel.planning.describe import Conditions
from attnsel.planning.plan import Plan
from attnsel.planning.policy import Policy


class Context(Conditions):
    caller: Caller = NO_LAYER
    checkpoints: Checkpoints | None = None
    keeper: Keeper | None = None
    recomputing = False
    replay: tuple[Plan, ...] = ()
    """In a recompute, the plans of the forward."""
    plans: tuple[Plan, ...] = ()
    """Those that have run."""
    is_counted = True
    """False for attnsel's own calls, as when a backward runs a forward again."""

    def repeat(self, forward: Forward) -> None:
        self.policy, self.is_early, self.has_huge_logits, self.replay = forward

    def as_forward(self) -> Forward:
        return Forward(self.policy, self.is_early, self.has_huge_logits, self.plans)

    def aside(self, policy: Policy | None, training: bool) -> Context:
        """For calls of attnsel's own, as in a backward, which no checkpoint notes or repeats."""
        other = Context(policy, training)
        other.caller, other.opaque, other.is_early = self.caller, self.opaque, self.is_early
        other.has_huge_logits, other.is_counted = self.has_huge_logits, False
        return other


class RunIn(Protocol):
    def __call__(self, context: Context, call: Call, options: Options) -> Result:
        """Runs one part of a call."""


def _find_checkpoints(context: Context, call: Call, options: Options, grad_enabled: bool) -> None:
    caller, found = context.caller, [] if context.opaque == FAKE else enclosing_checkpoints()
    if not found:
        return
    form = form_of(call, options, caller, context.opaque)
    checkpoints = context.checkpoints = Checkpoints(found, caller, context.policy, form)
    context.reentrant, context.recomputing = checkpoints.reentrant, checkpoints.recomputing
    if checkpoints.recomputing:
        if forward := checkpoints.forward():
            context.repeat(forward)
        elif checkpoints.has_log and not caller.is_routed_from_the_start:
            context.policy = None
    if context.policy is not None:
        checkpoints.require_routable(context.policy, grad_enabled)
        if context.policy.keep_outputs and not (context.opaque or options.ring):
            context.keeper = checkpoints.keeper(context.policy.keep_outputs)


def _may_be_training(context: Context, grad_enabled: bool) -> bool:
    """Although no tensor of the call needs a gradient."""
    hides_gradients = context.checkpoints is not None and context.checkpoints.may_hide_gradients
    if context.opaque == HIGHER_ORDER or (context.opaque == TRANSFORM and grad_enabled):
        return True  # vmap hides who needs a gradient
    policy, trainable = context.policy, context.caller.trainable
    if policy is not None and policy.training:
        return grad_enabled or hides_gradients
    # A frozen layer of a model that trains.
    may_be_lossy = grad_enabled and policy is not None and policy.may_be_lossy
    return may_be_lossy and trainable is not None and trainable.asked_by(context.caller)


def _is_early(caller: Caller, start: float) -> bool:
    done = caller.own_progress() if caller.own_progress else progress_now(caller.progress)
    caller.record.lacks_progress |= done is None
    return done is not None and done < start


def context_of(
    call: Call,
    options: Options,
    caller: Caller,
    policy: Policy | None,
    grad_enabled: bool = False,
) -> Context:
    """Compiled code hides its gradients: it says if they are on, and keeps `lse` for any."""
    context = Context(policy)
    context.caller = caller
    context.opaque = state.why_opaque(call.query, call.key, call.value, call.mask)
    if policy is not None and policy.sparse is not None and policy.sparse.start:
        context.is_early = _is_early(caller, policy.sparse.start)
    grad_enabled = grad_enabled or torch.is_grad_enabled()
    if context.opaque or checkpoint.may_be_in_checkpoint():
        _find_checkpoints(context, call, options, grad_enabled)
    if grad_enabled or context.checkpoints or context.opaque:
        context.reentrant |= options.keeps_lse
        has_backward = context.reentrant or call.needs_gradient
        context.training = has_backward or _may_be_training(context, grad_enabled)
        is_first_pass = has_backward and not (context.opaque or context.recomputing)
        if is_first_pass and policy is not None and caller.logits is not None:
            context.has_huge_logits = caller.logits.are_huge(call, options)
    return context
