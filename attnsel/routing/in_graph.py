"""Planning a compiled call while it is traced, so that the graph holds the kernel itself."""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.adapters import known_faults
from attnsel.adapters.probe import probe
from attnsel.adapters.transforms.size_workarounds import span
from attnsel.compat import state
from attnsel.compat.names import hint
from attnsel.core.cache import plans
from attnsel.core.call import EXAMPLE, Call, Options, Run
from attnsel.core.spec import CallSpec
from attnsel.dispatch import run
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.context import Context
from attnsel.planning import pipeline
from attnsel.planning.candidates import candidates_of
from attnsel.planning.describe import describe, key_of
from attnsel.planning.normalise import Normal
from attnsel.planning.plan import Choice, Plan, Planner
from attnsel.planning.policy import Policy, requested_policy, with_max_error
from attnsel.routing import counters, custom_op
from attnsel.routing.route import GRAPH_POLICIES, label_in_graph


def _plan_for_example(call: Call, options: Options, policy: Policy) -> Plan:
    """Real tensors of the traced sizes take the eager way, with its checks and autotuning."""
    device, example, storages = call.query.device, [], []
    for tensor in (x for x in (*call.tensors, call.mask) if x is not None):
        shape, strides = (tuple(map(hint, each)) for each in (tensor.shape, tensor.stride()))
        storages.append(torch.empty(span(shape, strides) + 1, dtype=tensor.dtype, device=device))
        example.append(storages[-1].as_strided(shape, strides))
    call, context = Call(*example), Context(policy)  # type: ignore[arg-type]
    if isinstance(plan := plans.get(key_of(call, options, context)), Plan):
        return plan
    generator = torch.Generator(device).manual_seed(0)
    for storage in storages:
        storage.normal_(generator=generator) if storage.is_floating_point() else storage.fill_(True)
    context.caller = Caller()
    run.run(context, call, options)
    return context.plans[0]


def _traceable_plan(call: Call, options: Options, policy: Policy) -> tuple[Run, Choice] | None:
    """The limits and the workarounds are asked about symbolic sizes, which guards the graph."""
    normal, conditions = Normal(call, options), Context(policy)
    spec: CallSpec = describe(normal.call, normal.options, conditions)
    query, key, value = ((*shape[:3], int(shape[3])) for shape in spec.shapes)
    spec = spec._replace(query_shape=query, key_shape=key, value_shape=value, in_graph=True)
    with state.isolated():
        # The compiler may leave out the copy that a workaround makes of a view.
        if spec.misaligned_start or Planner(spec, options, conditions).must_read_mask():
            return None
        plan = _plan_for_example(call, options.after(EXAMPLE), policy)
        assert plan.candidate is not None
        (candidate,), _ = candidates_of(plan.candidate.backend, spec)
        candidate = replace(candidate, max_error=plan.candidate.max_error)
        platform = probe([candidate.backend], spec.device)
        is_split = known_faults.must_be_split(candidate.kernel, platform, spec)
        if is_split or not (candidate.kernel.in_graph and plan.lasting):
            return None
        return normal.around(pipeline.bind(candidate, spec)), plan.choice


@torch.compiler.allow_in_graph  # unlike an op, it keeps a plan out of the compiler's disk cache
def attend(
    tensors: list[torch.Tensor],
    layer_id: torch.Tensor | None,
    counts: counters.OnDevice | None,
    policy_label: str,
    backend: str,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    exact: bool,
    max_error: float | None,
) -> torch.Tensor:
    """For sampling, on q, k, v and the mask. A plan that needs the host becomes the custom op."""
    call, scale = Call(*tensors), None if scale is None else float(scale)  # type: ignore[arg-type]
    max_error = None if max_error is None else float(max_error)
    flags = (bool(is_causal), scale, bool(enable_gqa))
    options = Options(0.0, *flags, exact=bool(exact), max_error=max_error)
    found = None
    with state.without_autocast():
        try:
            policy = with_max_error(GRAPH_POLICIES.get(policy_label), max_error)
            policy = policy or requested_policy(backend or "auto", max_error=max_error)
            if state.is_fake(call.query) and label_in_graph(policy):
                found = _traceable_plan(call, options, policy)
        except Exception:  # the op meets the same refusal or failure, and reports it as it should
            found = None
        slot = None if found is None else counters.slot_of(found[1])
        if found is None or slot is None:
            return custom_op.attend(tensors, options, layer_id, backend)
        result = found[0](call)
        if counts is not None:
            counters.add(counts, slot, result.measured)
        return result.out
