"""The one way through: find the checkpoint, look the plan up, run it, and count the call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from attnsel.compat import checkpoint, state
from attnsel.core.cache import plans
from attnsel.core.call import Call, Options, Result
from attnsel.core.errors import AttnselError, Rejection, UnsupportedError
from attnsel.dispatch import opaque, parts
from attnsel.dispatch.context import Context
from attnsel.planning.candidates import is_out_of_memory
from attnsel.planning.describe import describe, key_of
from attnsel.planning.normalise import Normal
from attnsel.planning.plan import Plan, Planner, failure_of, replayed


def attend(context: Context, call: Call, options: Options) -> Result:
    """Run one of the user's calls. `context_of` has found its checkpoints."""
    if context.caller.observer is not None:
        parts.show(context, call, options)
    try:
        result = run(context, call, options)
    finally:
        if context.keeper is not None:
            context.keeper.count(context.caller.record)
    if context.policy is not None:
        context.caller.record.count(context.plans)
        if context.checkpoints is not None:
            context.checkpoints.note(context.as_forward(), context.keeper)
        if context.policy.sparse is not None and context.caller.module() is None:
            _announce_if_dense(context)
        if context.caller.after_call is not None:
            _after_call(context.caller.after_call, context, call)
    return result


def _after_call(function: Callable[[], None], context: Context, call: Call) -> None:
    """It may read the report's tensors, which neither a tracer nor a CUDA graph must see."""
    if not (context.opaque or state.dispatch_modes() or state.is_capturing(call.query.device)):
        function()


def _announce_if_dense(context: Context) -> None:
    """A call outside any layer has no report that could say so."""
    choice = context.plans[0].choice
    is_alone = context.policy is not None and context.policy.names == ("sparse", "fast")
    if is_alone and choice.backend != "sparse" and not context.is_early:
        reasons = [each.reason for each in choice.skipped if each.backend == "sparse"]
        why = f"{choice.why_dense}." if choice.why_dense else " ".join(reasons) or choice.source
        warnings.warn(f"attnsel: sparse calls ran dense, as under fast, since {why}", stacklevel=1)


def run(context: Context, call: Call, options: Options) -> Result:
    """A call, or a part of it, on its plan: the checkpoint's, the cache's, or a new one."""
    key = _opaque_key(context, call, options) if context.opaque else key_of(call, options, context)
    record = context.caller.record
    failures = record.failures.get(key, ()) if record.failures else ()
    forward = context.replay and context.replay[len(context.plans) :][:1]
    whole_key = (key, forward, failures) if forward or failures else key
    plan = plans.get(whole_key)
    if plan is None:
        plan = _new_plan(context, call, options, forward, failures)
        if key is not None and getattr(plan, "lasting", True):
            plans.put(whole_key, plan)
    if not isinstance(plan, Plan):
        return plan(run, context, call)
    undo = _savepoint(context, call, options) if context.checkpoints is not None else None
    try:
        result = plan.run(call) if context.keeper is None else context.keeper.run(plan, call)
    except Exception as failure:
        if undo is not None:
            undo()
        # Raised from here: a frame that kept the exception would keep these tensors, in a cycle.
        other = _fall_through(failure, plan, key, context, call, options)
        if other is None:
            raise
        return other
    context.plans += (plan,)
    if result.measured is not None:
        record.tallies[plan.choice.backend].add(result.measured)
    return result


def _opaque_key(context: Context, call: Call, options: Options) -> Hashable:
    """None for a call that is left to torch, whose tensors may have no plain sizes."""
    with state.without_jit_trace():
        return None if opaque.is_left_to_torch(context, call) else key_of(call, options, context)


def _new_plan(
    context: Context,
    call: Call,
    options: Options,
    forward: Sequence[Plan],
    failures: Sequence[Rejection],
) -> Plan | parts.Split:
    """All that is not worth doing in every call: checking it, describing it, and choosing."""
    with state.without_jit_trace():
        if split := parts.split_for(context, call, options):
            return split
        if opaque.is_left_to_torch(context, call):
            return opaque.plan_on_torch(options, context.opaque)
        with state.without_dispatch_modes():
            normal = Normal(call, options)
            spec = describe(normal.call, normal.options, context)
    with state.isolated():
        try:
            planner = Planner(spec, normal.options, context, failures)
            plan = replayed(forward[0], spec) if forward else None
            was_read = bool(
                forward and forward[0].spec.mask_read and spec.mask and spec.mask.readable
            )
            if was_read or (plan is None and planner.must_read_mask()):
                return normal.around(functools.partial(parts.with_mask_read, normal.options))
            plan = plan or planner.plan(normal.call)
        except UnsupportedError as refusal:
            raise context.caller.explained(refusal, call) from None
    return replace(plan, run=normal.around(plan.run))


def _savepoint(context: Context, call: Call, options: Options) -> Callable[[], None] | None:
    """A recompute will not repeat a failed launch, nor what that saved or drew."""
    assert context.checkpoints is not None
    if context.replay or context.policy is None or not context.policy.falls_through:
        return None
    forget = checkpoint.savepoint(context.checkpoints.forwards)
    if not options.dropout_p:
        return forget
    device = call.query.device
    drawn = state.random_state(device)

    def undo() -> None:
        forget()
        state.set_random_state(device, drawn)

    return undo


def _fall_through(
    failure: Exception, plan: Plan, key: Hashable, context: Context, call: Call, options: Options
) -> Result | None:
    """A list, `auto` and `fast` pass over a kernel that cannot launch. None if `failure` stands."""
    is_checkpoints_own = type(failure).__module__ == checkpoint.MODULE  # as when it stops early
    is_passed_on = is_checkpoints_own or isinstance(failure, AttnselError)
    if is_passed_on or is_out_of_memory(failure) or context.replay or plan.candidate is None:
        return None
    failures, rejection = context.caller.record.failures, failure_of(plan.choice.backend, failure)
    if any(each.backend == rejection.backend for each in failures.get(key, ())):
        return None
    failures.put(key, (*failures.get(key, ()), rejection))
    try:
        return run(context, call, options)
    except Exception as error:
        failures.pop(key, None)  # the call itself may be at fault, so no kernel is passed over
        if context.opaque or not isinstance(error, UnsupportedError):
            raise
    return None
