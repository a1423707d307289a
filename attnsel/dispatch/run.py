"""The one way through: Request -> typed mask -> CallSpec -> Plan -> Result -> record."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from attnsel.adapters import sdpa
from attnsel.compat import checkpoint, intercept, state
from attnsel.core.advice.messages import one_line
from attnsel.core.errors import AttnselError, Rejection, UnsupportedError
from attnsel.core.request import Request, Result
from attnsel.dispatch import lse, nonfinite, sparsity
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.checkpoint import policy_in_force
from attnsel.dispatch.context import Context, context_of
from attnsel.dispatch.ring import around_ring
from attnsel.masks.classify import with_mask_read
from attnsel.masks.varlen import within_segments
from attnsel.masks.window import within_window
from attnsel.planning import opaque
from attnsel.planning.candidates import is_out_of_memory
from attnsel.planning.describe import describe
from attnsel.planning.normalise import normalise, validate
from attnsel.planning.plan import Plan, ReadMask, make_plan, plans, replay_plan
from attnsel.planning.policy import (
    Policy,
    policy_of,
    without_lossy,
    without_mask_promise,
    without_progress,
    without_sparse,
)

_FP32 = policy_of(("fp32",))


def attend(
    request: Request, caller: Caller, policy: Policy | None, grad_enabled: bool = False
) -> Result:
    """Run one call. Compiled code, which hides whether gradients are enabled, says so itself."""
    if request.segments is not None or request.window is not None:
        return _attend_in_parts(request, caller, policy, grad_enabled)
    if request.ring:
        return _attend_around_ring(request, caller, policy, grad_enabled)
    if request.exact and policy is not None:
        policy = without_lossy(policy)
    if policy is not None and policy.sparse is not None:
        request, policy = _sparse_or_dense(request, caller, policy)
    context = context_of(request, caller, policy, grad_enabled)
    if context.recomputing:
        policy = context.policy
    elif caller.observer is not None:
        with intercept.not_intercepting():
            caller.observer(request, context.training)
    if request.return_lse:
        return _run_with_lse(request, caller, policy, context)
    if policy is None or policy.on_nonfinite is not None:
        return _run_as_asked(request, caller, policy, context)
    return run(request, caller, policy, context)


def _sparse_or_dense(request: Request, caller: Caller, policy: Policy) -> tuple[Request, Policy]:
    options, record = policy.sparse, caller.record.sparsity
    assert options is not None
    reason, progress = sparsity.why_unsuited(request), options.progress or caller.progress
    if not reason and options.start:
        done = progress() if progress else None
        record.lacks_progress |= done is None
        reason = sparsity.EARLY if done is not None and done < options.start else ""
    if reason:
        record.dense[reason] += 1
        return request, without_sparse(policy)
    return replace(request, sparse=options, note_sparsity=record.note), without_progress(policy)


def _attend_in_parts(
    request: Request, caller: Caller, policy: Policy | None, grad_enabled: bool
) -> Result:
    validate(request)
    policy = policy and without_mask_promise(policy)  # the parts' masks are not the model's
    each = functools.partial(attend, caller=caller, policy=policy, grad_enabled=grad_enabled)
    if request.segments is not None:
        return within_segments(each, request)
    return within_window(each, request, takes_masks=policy is None or policy.starts_with_torch)


def _attend_around_ring(
    request: Request, caller: Caller, policy: Policy | None, grad_enabled: bool
) -> Result:
    policy = policy_in_force(caller, policy)
    each = functools.partial(attend, caller=caller, policy=policy, grad_enabled=grad_enabled)
    return around_ring(each, request, has_lse=policy is None or policy.returns_lse)


def _run_with_lse(
    request: Request, caller: Caller, policy: Policy | None, context: Context
) -> Result:
    first = functools.partial(_run_as_asked, caller=caller, policy=policy, context=context)
    is_learned = request.mask is not None and request.mask.tensor.requires_grad
    if policy is None or context.opaque or is_learned:
        return lse.from_logits(first, request)
    again = functools.partial(run, caller=caller, policy=policy, context=Context(training=True))
    return lse.with_gradient(first(request), request, again)


def _run_as_asked(
    request: Request, caller: Caller, policy: Policy | None, context: Context
) -> Result:
    """On torch if the layer has no backend, and guarded if `on_nonfinite` is set."""
    if policy is None:
        with intercept.not_intercepting():
            return sdpa.run_untouched(request)
    first = functools.partial(run, caller=caller, policy=policy, context=context)
    if policy.on_nonfinite is None:
        return first(request)
    alone = Context(context.opaque, context.training)
    retry = functools.partial(run, caller=caller, policy=_FP32, context=alone)
    return nonfinite.run_guarded(first, retry, request, caller, policy, context)


def run(request: Request, caller: Caller, policy: Policy, context: Context) -> Result:
    shape = None
    if context.opaque and (plan := opaque.plan_for(policy, request, caller, context)):
        return _execute(plan, request, caller, context)
    query, key = request.query.shape, request.key.shape
    if (
        request.mask is not None
        or context.opaque
        or not (len(query) == len(key) == 4 and key == request.value.shape)
        or not (query[0] == key[0] and query[1] == key[1])
    ):
        request, shape = normalise(request)
    request, plan = _planned(request, caller, policy, context)
    try:
        result = _execute(plan, request, caller, context)
    except Exception as failure:
        result = _fall_through(failure, plan, request, caller, context)
    return result if shape is None else result.reshaped(shape)


def _planned(
    request: Request,
    caller: Caller,
    policy: Policy,
    context: Context,
    failures: Sequence[Rejection] = (),
) -> tuple[Request, Plan]:
    """The call's plan: its checkpoint's, else the cache's, else a new one."""
    spec = describe(
        request, context.training, policy.follows_switches, context.opaque, context.reentrant
    )
    key = (context.forward or policy, spec)
    plan = None if failures else plans.get(key)
    if plan is None:
        with state.isolated():
            validate(request)
            if context.forward is not None:
                plan = replay_plan(context.forward, request, spec, caller)
            else:
                plan = make_plan(policy, request, spec, caller, failures)
        if plan.lasting:
            plans.put(key, plan)
    if isinstance(plan, ReadMask):
        return _planned(with_mask_read(request), caller, policy, context, failures)
    return request, plan


def _execute(plan: Plan, request: Request, caller: Caller, context: Context) -> Result:
    checkpoints = context.checkpoints
    result = plan.run(request) if checkpoints is None else checkpoints.run(plan, request)
    result.choice = plan.choice
    caller.record.calls[plan.choice] += 1
    return result


def _may_fall_through(failure: Exception, context: Context) -> bool:
    is_checkpoints_own = type(failure).__module__ == checkpoint.MODULE  # as when it stops early
    is_the_kernels = not (isinstance(failure, AttnselError) or is_checkpoints_own)
    return is_the_kernels and not is_out_of_memory(failure) and context.forward is None


def _fall_through(
    failure: Exception, plan: Plan, request: Request, caller: Caller, context: Context
) -> Result:
    """A list, `auto` and `fast` pass over a kernel that cannot launch, for this CallSpec."""
    failures: list[Rejection] = []
    failed_plans: list[Plan] = []
    while _may_fall_through(failure, context):
        reason = f"it raised {one_line(failure)}"
        failures.append(Rejection(plan.choice.backend, "trial", reason, "Run `attnsel doctor`."))
        failed_plans.append(plan)
        try:
            request, plan = _planned(request, caller, plan.policy, context, failures)
            return _execute(plan, request, caller, context)
        except UnsupportedError as refusal:
            # If no backend is left, the call itself may be at fault, and none is passed over.
            for each in failed_plans:
                plans.pop((each.policy, each.spec), None)
            if context.opaque:
                raise refusal from failure
            break
        except Exception as next_failure:
            failure = next_failure
    raise failure
