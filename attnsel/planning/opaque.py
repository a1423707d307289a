"""Calls that attnsel cannot see into: under a tracer or a transform, or on a tensor subclass."""

from __future__ import annotations

import functools

from attnsel.adapters import sdpa
from attnsel.adapters.transforms.layout import without_interception
from attnsel.core.errors import Rejection, unsupported
from attnsel.core.request import Request
from attnsel.core.spec import DTENSOR, FAKE, NESTED, TRANSFORM, CallSpec
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.context import Context
from attnsel.dispatch.report import choice_of, family
from attnsel.planning.plan import Plan
from attnsel.planning.policy import Policy

_FIXES = {
    NESTED: "Pad the batch and pass a mask, or use sdpa.",
    DTENSOR: "Pass each rank's local tensors, or use sdpa.",
}
_RUN = functools.partial(without_interception, sdpa.run_untouched)


def plan_for(policy: Policy, request: Request, caller: Caller, context: Context) -> Plan | None:
    """A plan that leaves the call to torch, or None if a named backend is to be tried."""
    opaque = context.opaque
    if opaque == TRANSFORM and context.training and request.query.is_cuda:
        return None  # torch's choice may be cuDNN, whose gradients would be wrong
    if opaque in _FIXES and not policy.follows_switches:
        reason = f"the call has {opaque}."
        rejections = [Rejection(name, "layout", reason, _FIXES[opaque]) for name in policy.names]
        raise unsupported(rejections, caller.name)
    if opaque == FAKE and not policy.follows_switches:
        caller.record.warn_once(
            f"{family(caller.name)} is traced with fake tensors, as by torch.export, so the graph "
            f"holds torch's SDPA and not {policy.names[0]}. Call attnsel.reset_backend first."
        )
    if not policy.starts_with_torch and opaque not in (*_FIXES, FAKE):
        return None
    choice = choice_of("sdpa", f"left to torch, for {opaque}")
    return Plan(policy, CallSpec(opaque=opaque), None, (), _RUN, choice)
