"""Making a Plan: which kernel runs a call, and through which transforms."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from attnsel.adapters import registry, sdpa_math, sparse
from attnsel.adapters.probe import hardware_of
from attnsel.core.advice.messages import one_line
from attnsel.core.call import SPLIT, Call, Options, Run
from attnsel.core.errors import Rejection, UnsupportedError, unsupported
from attnsel.core.names import AUTOMATIC
from attnsel.core.spec import CallSpec, dtype_name
from attnsel.planning import pipeline
from attnsel.planning.autotune import ranking
from attnsel.planning.candidates import (
    STRATEGY_NAMES,
    Candidate,
    alternatives,
    candidates_of,
    is_large,
    is_out_of_memory,
)
from attnsel.planning.describe import Conditions
from attnsel.planning.policy import Policy, fixed_order

_PROMISES = {False: ("none",), "padding": ("none", "padding")}
_HUGE_LOGITS = (
    "training",
    "the logits or the mask are so large that a fused backward would be wrong.",
    "Nothing is needed: such calls run on math, in float32.",
)


@dataclass(frozen=True, eq=False)
class Choice:
    """A plan as the report shows it. Plans for different lengths share one."""

    backend: str
    source: str
    skipped: tuple[Rejection, ...] = ()
    measured: str = ""
    """The timings behind an automatic choice."""
    why_dense: str = ""
    """Under `Sparse`."""
    max_error: float | None = None
    seconds: tuple[float, float] = (0.0, 0.0)
    """Of a call on this backend and on torch's default, if both were timed."""
    mask: str = ""
    """What was found in it."""


choice_of = functools.lru_cache(maxsize=1024)(Choice)


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """The decision for one kind of call. Nothing else is cached, reported or replayed."""

    run: Run
    """The whole call: its transforms, its options, the kernel and the kernel's backward."""
    choice: Choice
    spec: CallSpec
    candidate: Candidate | None = None
    """The backend, its kernel and its padding strategy. None for a call that is left to torch."""
    lasting: bool = True
    """False if a passing state had a say, so that the next such call is planned anew."""


def _may_autotune(policy: Policy, spec: CallSpec) -> bool:
    on = spec.enabled
    repeatable = spec.deterministic or on.cudnn_deterministic
    has_values = not spec.opaque and spec.device.type != "meta"
    has_work = 0 not in spec.query_shape[:3] and 0 not in spec.value_shape
    may_fuse = on.flash or on.efficient or on.cudnn
    return policy.measure and has_values and has_work and not repeatable and may_fuse


class Planner:
    """For one normalised call. `failures` are of the kernels that could not launch it."""

    def __init__(
        self,
        spec: CallSpec,
        options: Options,
        conditions: Conditions,
        failures: Sequence[Rejection] = (),
    ) -> None:
        policy = conditions.policy
        assert policy is not None
        names, self._why_dense = policy.names, ""
        if options.exact:
            names = tuple("auto" if name in AUTOMATIC else name for name in names)
            names = tuple(n for n in names if n == "auto" or registry.backend_named(n).exact)
        if policy.sparse is not None and "sparse" in names:
            early = "the run had not reached `start`" * conditions.is_early
            self._why_dense = sparse.why_unsuited(spec) or early
            names = tuple(name for name in names if name != "sparse" or not self._why_dense)
        promise = None if SPLIT in options.applied else policy.mask
        self._policy = replace(policy, names=names or ("auto",), mask=promise)
        self._failures, self._failed = failures, {each.backend for each in failures}
        self._has_huge_logits = conditions.has_huge_logits
        self._spec = self._with_settled_mask_gradient(spec)

    def _offers(self, spec: CallSpec, call: Call | None = None) -> Iterator[ranking.Ranking]:
        """What each name offers, in order. Without a call, nothing is measured."""
        for name in self._policy.names:
            if name in AUTOMATIC and _may_autotune(self._policy, spec):
                if call is not None:
                    yield ranking.rank(call, spec, name)
                name = "sdpa"  # a backend that has not passed its checks is not fallen back on
            for backend in fixed_order(name, hardware_of(spec.device), spec):
                yield ranking.Ranking(*candidates_of(backend, spec))

    def _with_settled_mask_gradient(self, spec: CallSpec) -> CallSpec:
        """A mask that may turn out to need a gradient is planned so, if a backend allows it."""
        if spec.mask is None or spec.mask.gradient is not None:
            return spec
        learned = spec._replace(mask=spec.mask._replace(gradient=True, readable=False))
        is_possible = any(offer.candidates for offer in self._offers(learned))
        return learned if is_possible and self._policy.mask not in _PROMISES else spec

    def must_read_mask(self) -> bool:
        """A mask is read if a promise or the backend needs that, or if the call is large."""
        spec = self._spec
        if spec.mask is None or not spec.mask.readable:
            return False
        if spec.mask.kind not in _PROMISES.get(self._policy.mask, (spec.mask.kind,)):
            return True
        subjects: set[str] = set()
        for offer in self._offers(spec):
            if offer.skipped and all(each.subject == "mask" for each in offer.skipped):
                return True
            subjects |= {each.subject for each in offer.skipped}
            for first in (c for c in offer.candidates if c.backend.name not in self._failed):
                drops_keys = first.backend.key_mask and spec.mask.kind == "padding"
                has_own_way = drops_keys or first.backend.fingerprint
                return not has_own_way and bool(is_large(spec, first.kernel))
        return "mask" in subjects  # a refusal must not blame a mask that is only padding

    def _require_promise(self) -> None:
        mask, promise = self._spec.mask, self._policy.mask
        if mask is None or promise not in _PROMISES or mask.kind in _PROMISES[promise]:
            return
        if not self._spec.mask_read and not mask.gradient:
            return  # it cannot be read here, and is run as it is
        padding = mask.kind == "padding"
        what = "hides some keys" if padding else "is more than key padding"
        kind = "" if mask.padding else f" {dtype_name(mask.dtype)}"
        shape = "" if mask.padding else f" of shape {list(mask.shape)}"
        reason = f"mask={promise!r} was declared, but a{kind} mask{shape} arrived that {what}."
        fix = 'Declare mask="padding".' if padding else "Declare mask=True, or leave it out."
        rejection = Rejection(", ".join(self._policy.names), "mask", reason, fix)
        raise unsupported([rejection], "this call")

    def _refusal(self, rejections: list[Rejection]) -> UnsupportedError:
        refused = {each.backend for each in rejections}
        others = [name for name in alternatives(self._spec) if name not in refused]
        return unsupported(rejections, "this call", others)

    def plan(self, call: Call) -> Plan:
        """On the first backend that fits the call."""
        self._require_promise()
        skipped, measured, lasting = list(self._failures), "", True
        for offer in self._offers(self._spec, call):
            skipped += offer.skipped
            measured, lasting = measured or offer.measured, lasting and offer.lasting
            for candidate in (c for c in offer.candidates if c.backend.name not in self._failed):
                if self._has_huge_logits and _is_fused(candidate):
                    skipped.append(Rejection(candidate.backend.name, *_HUGE_LOGITS))
                    candidate = Candidate(sdpa_math.BACKEND, sdpa_math.for_huge_logits())
                try:
                    run = pipeline.bind(candidate, self._spec)
                except Exception as error:  # recording compiles a kernel for these strides
                    if is_out_of_memory(error):
                        raise
                    skipped.append(failure_of(candidate.backend.name, error))
                    continue
                source = ": ".join(filter(None, [candidate.kernel.source, candidate.kernel.detail]))
                if self._spec.blocks and candidate.strategy != "mask":
                    source += "," + STRATEGY_NAMES[candidate.strategy]
                reasons = (tuple(dict.fromkeys(skipped)), measured, self._why_dense)
                seconds = offer.seconds.get(candidate.label, (0.0, 0.0))
                facts = (candidate.max_error, seconds, str(self._spec.blocks or ""))
                choice = choice_of(candidate.backend.name, source, *reasons, *facts)
                return Plan(run, choice, self._spec, candidate, lasting)
        raise self._refusal(skipped)


def failure_of(backend: str, error: Exception) -> Rejection:
    return Rejection(backend, "trial", f"it raised {one_line(error)}", "Run `attnsel doctor`.")


def _is_fused(candidate: Candidate) -> bool:
    """A registered function's backward is its author's affair."""
    return candidate.kernel.second_derivatives != "yes" and not candidate.backend.fingerprint


def replayed(forward: Plan, spec: CallSpec) -> Plan | None:
    """The forward's kernel, for a recompute whose tensors may lie otherwise in memory.

    None if it cannot run there: a reentrant checkpoint's first pass does not see all gradients.
    """
    before = forward.spec
    masks = [(x.mask_kind, x.mask_read, x.causal, x.blocks is None) for x in (spec, before)]
    fits = spec.mask_gradient <= before.mask_gradient and spec.training <= before.training
    if forward.candidate is None or masks[0] != masks[1] or not fits:
        return None
    return Plan(pipeline.bind(forward.candidate, spec), forward.choice, spec, forward.candidate)
