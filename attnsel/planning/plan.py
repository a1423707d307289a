"""Making a Plan: which kernel runs a call, and through which transforms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from attnsel.adapters.probe import hardware_of
from attnsel.core.cache import BoundedCache
from attnsel.core.errors import Rejection, UnsupportedError, unsupported
from attnsel.core.names import AUTOMATIC
from attnsel.core.request import Choice, Request, Run, Transform
from attnsel.core.respelling import respelled
from attnsel.core.spec import CallSpec, dtype_name
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.report import choice_of
from attnsel.planning import pipeline
from attnsel.planning.autotune import ranking
from attnsel.planning.candidates import Candidate, alternatives, candidates_of, is_large
from attnsel.planning.policy import Policy, fixed_order
from attnsel.planning.weights import float32_weights


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """The decision for one CallSpec. Nothing else is cached, reported or replayed."""

    policy: Policy
    spec: CallSpec
    candidate: Candidate | None
    """The backend, its kernel and its padding strategy. None for a call that is left to torch."""
    transforms: tuple[Transform, ...]
    run: Run
    """The kernel inside its transforms."""
    choice: Choice
    lasting: bool = True
    """False if a passing state had a say, so that the next such call is planned anew."""


class ReadMask:
    """Stands in the cache for a call whose plan depends on its mask's values."""

    lasting = True


READ_MASK = ReadMask()
plans: BoundedCache[tuple[Policy | Plan, CallSpec], Plan | ReadMask] = BoundedCache(4096)
_PROMISES = {False: ("none",), "padding": ("none", "padding")}


def _may_autotune(policy: Policy, spec: CallSpec) -> bool:
    on = spec.enabled
    repeatable = spec.deterministic or on.cudnn_deterministic
    has_values = (
        not spec.opaque and spec.device.type != "meta" and spec.scores * min(spec.value_shape) > 0
    )
    return (
        policy.measure and has_values and not repeatable and (on.flash or on.efficient or on.cudnn)
    )


def _options(policy: Policy, request: Request | None, spec: CallSpec) -> Iterator[ranking.Ranking]:
    """What each name offers, in order. Without a request, nothing is measured."""
    for name in policy.names:
        if name in AUTOMATIC and _may_autotune(policy, spec):
            if request is not None:
                yield ranking.rank(request, spec, name)
            name = "sdpa"  # a backend that has not passed its checks is not fallen back on
        for backend in fixed_order(name, hardware_of(spec.device), spec):
            yield ranking.Ranking(*candidates_of(backend, spec))


def _needs_reading(policy: Policy, spec: CallSpec, failed: set[str]) -> bool:
    """A mask is read if a promise or the backend needs that, or if the call is large."""
    if spec.mask is None or not spec.mask.readable:
        return False
    if spec.mask.kind not in _PROMISES.get(policy.mask, (spec.mask.kind,)):
        return True
    subjects: set[str] = set()
    for option in _options(policy, None, spec):
        if option.skipped and all(each.subject == "mask" for each in option.skipped):
            return True
        subjects |= {each.subject for each in option.skipped}
        for first in (each for each in option.candidates if each.backend.name not in failed):
            has_own_way = first.backend.key_mask or first.backend.fingerprint
            return not has_own_way and is_large(spec, first.kernel)
    return "mask" in subjects  # a refusal must not blame a mask that is only padding


def _require_promise(policy: Policy, spec: CallSpec, caller: Caller) -> None:
    mask = spec.mask
    if mask is None or policy.mask not in _PROMISES or mask.kind in _PROMISES[policy.mask]:
        return
    if not spec.mask_read and not mask.gradient:
        return  # it cannot be read here, and is run as it is
    padding = mask.kind == "padding"
    what = "hides some keys" if padding else "is more than key padding"
    kind = "" if mask.padding else f" {dtype_name(mask.dtype)}"
    shape = "" if mask.padding else f" of shape {list(mask.shape)}"
    reason = f"mask={policy.mask!r} was declared, but a{kind} mask{shape} arrived that {what}."
    fix = 'Declare mask="padding".' if padding else "Declare mask=True, or leave it out."
    raise unsupported([Rejection(", ".join(policy.names), "mask", reason, fix)], caller.name)


def _refusal(rejections: list[Rejection], spec: CallSpec, caller: Caller) -> UnsupportedError:
    layer = caller.module()
    weights = float32_weights(layer) if layer and "float32" in spec.cast_dtypes else []
    note = f"\n    This layer has float32 weights: {', '.join(weights)}."
    rejections = [
        replace(each, reason=each.reason + note) if weights and each.subject == "dtype" else each
        for each in rejections
    ]
    rejections = [replace(each, fix=respelled(each.fix, caller.respelling)) for each in rejections]
    others = [name for name in alternatives(spec) if all(r.backend != name for r in rejections)]
    return unsupported(rejections, caller.name, others)


def _with_settled_mask_gradient(policy: Policy, spec: CallSpec) -> CallSpec:
    """A mask that may turn out to need a gradient is planned so, if a backend allows it."""
    if spec.mask is None or spec.mask.gradient is not None:
        return spec
    learned = spec._replace(mask=spec.mask._replace(gradient=True, readable=False))
    is_possible = any(option.candidates for option in _options(policy, None, learned))
    return learned if is_possible and policy.mask not in _PROMISES else spec


def _built(
    policy: Policy, spec: CallSpec, candidate: Candidate, choice: Choice, lasting: bool = True
) -> Plan:
    transforms = pipeline.transforms_for(candidate, spec)
    run = pipeline.composed(candidate, transforms)
    return Plan(policy, spec, candidate, transforms, run, choice, lasting)


def make_plan(
    policy: Policy, request: Request, spec: CallSpec, caller: Caller, failures: Sequence[Rejection]
) -> Plan | ReadMask:
    """Plan the call on the first backend that fits it and is not among the `failures`."""
    spec, failed = _with_settled_mask_gradient(policy, spec), {each.backend for each in failures}
    if _needs_reading(policy, spec, failed):
        return READ_MASK
    _require_promise(policy, spec, caller)
    skipped, measured, lasting = list(failures), "", True
    for option in _options(policy, request, spec):
        skipped += option.skipped
        measured, lasting = measured or option.measured, lasting and option.lasting
        for candidate in (each for each in option.candidates if each.backend.name not in failed):
            kernel = candidate.kernel
            source = ": ".join(filter(None, [kernel.source, kernel.detail]))
            choice = choice_of(
                candidate.backend.name, source, tuple(dict.fromkeys(skipped)), measured
            )
            return _built(policy, spec, candidate, choice, lasting)
    raise _refusal(skipped, spec, caller)


def replay_plan(forward: Plan, request: Request, spec: CallSpec, caller: Caller) -> Plan | ReadMask:
    """The forward's plan, for a recompute whose tensors may lie otherwise in memory."""
    if spec == forward.spec:
        return forward
    if forward.spec.mask_read and spec.mask is not None and spec.mask.readable:
        return READ_MASK
    candidate, before = forward.candidate, forward.spec.mask
    is_same_mask = (spec.mask_kind, spec.mask_read, spec.causal) == (
        forward.spec.mask_kind, forward.spec.mask_read, forward.spec.causal
    )  # fmt: skip
    lacks_gradient = spec.mask_gradient and not (before and before.gradient)
    if candidate and is_same_mask and not lacks_gradient and spec.training <= forward.spec.training:
        return _built(forward.policy, spec, candidate, forward.choice)
    # A reentrant checkpoint's first pass could not see that the mask needs a gradient.
    return make_plan(forward.policy, request, spec, caller, [])
