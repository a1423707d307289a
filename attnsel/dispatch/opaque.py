"""Calls that attnsel cannot see into: under a tracer or a transform, or on a tensor subclass."""

from __future__ import annotations

from attnsel.adapters import sdpa
from attnsel.compat import intercept
from attnsel.core.call import Call, Options, Result
from attnsel.core.errors import Rejection, unsupported
from attnsel.core.spec import DTENSOR, FAKE, NESTED, TRANSFORM, CallSpec
from attnsel.core.text import family
from attnsel.dispatch.context import Context
from attnsel.planning.plan import Plan, choice_of

_FIXES = {
    NESTED: "Pad the batch and pass a mask, or use sdpa.",
    DTENSOR: "Pass each rank's local tensors, or use sdpa.",
}


def is_left_to_torch(context: Context, call: Call) -> bool:
    """False if a named backend is to be tried."""
    opaque, policy, caller = context.opaque, context.policy, context.caller
    if policy is None or not opaque:
        return policy is None
    if opaque == TRANSFORM and context.training and call.query.is_cuda:
        return False  # torch's choice may be cuDNN, whose gradients would be wrong
    if opaque in _FIXES and not policy.accepts_torch:
        reason = f"the call has {opaque}."
        rejections = [Rejection(name, "layout", reason, _FIXES[opaque]) for name in policy.names]
        raise unsupported(rejections, caller.name)
    if opaque == FAKE and not policy.accepts_torch:
        caller.record.warn_once(
            f"{family(caller.name)} is traced with fake tensors, as by torch.export, so the graph "
            f"holds torch's SDPA and not {policy.names[0]}. Call attnsel.reset_backend first."
        )
    return policy.starts_with_torch or opaque in (*_FIXES, FAKE)


def plan_on_torch(options: Options, opaque: str) -> Plan:
    def run(call: Call) -> Result:
        with intercept.not_intercepting():
            return sdpa.run_untouched(call, options)

    return Plan(run, choice_of("sdpa", f"left to torch, for {opaque}"), CallSpec(opaque=opaque))
