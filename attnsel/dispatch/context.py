"""What surrounds a call: training, checkpoints, tracers and transforms."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attnsel.compat import checkpoint, state
from attnsel.core.request import Request
from attnsel.core.spec import FAKE, HIGHER_ORDER, TRANSFORM
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.checkpoint import Checkpoints, enclosing_checkpoints
from attnsel.planning.plan import Plan
from attnsel.planning.policy import Policy


@dataclass(slots=True)
class Context:
    opaque: str = ""
    training: bool = False
    checkpoints: Checkpoints | None = None
    reentrant: bool = False
    recomputing: bool = False
    forward: Plan | None = None
    """In a recompute, the plan to repeat."""
    policy: Policy | None = None
    """In a recompute, the forward's policy. None if the forward was not routed."""


_INFERENCE = Context()


def context_of(
    request: Request, caller: Caller, policy: Policy | None, grad_enabled: bool
) -> Context:
    mask = None if request.mask is None else request.mask.tensor
    opaque = state.why_opaque(request.query, request.key, request.value, mask)
    if not (opaque or grad_enabled or checkpoint.may_be_in_checkpoint()):
        return _INFERENCE
    context, hides_gradients = Context(opaque), False
    grad_enabled = grad_enabled or torch.is_grad_enabled()
    if found := [] if opaque == FAKE else enclosing_checkpoints():
        checkpoints = context.checkpoints = Checkpoints(found, caller, request, opaque)
        context.reentrant, context.recomputing = checkpoints.reentrant, checkpoints.recomputing
        hides_gradients = checkpoints.may_hide_gradients
        if context.recomputing:
            context.forward = checkpoints.forward_plan()
            if context.forward is not None:
                policy = context.forward.policy
            elif checkpoints.has_log and not caller.is_routed_from_the_start:
                policy = None
            context.policy = policy
        if policy is not None:
            checkpoints.require_routable(policy, grad_enabled)
    context.training = (
        request.needs_gradient
        or context.reentrant
        or opaque == HIGHER_ORDER
        or (opaque == TRANSFORM and grad_enabled)  # vmap hides whether a tensor needs a gradient
        or (policy is not None and policy.training and (grad_enabled or hides_gradients))
    )
    return context
