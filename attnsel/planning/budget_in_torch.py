"""Checking and mending without Triton. This waits for the GPU, to learn which heads to redo."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.adapters import sdpa
from attnsel.adapters.transforms import split
from attnsel.compat import intercept, state
from attnsel.core.cache import plans
from attnsel.core.call import READ, Call, Options, Result
from attnsel.kernels.check import reference
from attnsel.kernels.check.scheme import BLOCK, Rules
from attnsel.masks.convert import from_edges
from attnsel.planning.autotune import timing
from attnsel.planning.candidates import candidates_of
from attnsel.planning.describe import Conditions, describe, key_of


def _exactly(rules: Rules, call: Call, causal: bool, lse: bool) -> Result:
    options = Options(0.0, causal, rules.scale, True, lse, applied=(READ,))
    conditions = Conditions(training=call.needs_gradient)
    key = ("exactly", key_of(call, options, conditions))
    if (run := plans.get(key)) is None:
        from attnsel.planning import pipeline  # which imports this module

        spec = describe(call, options, conditions)
        with state.isolated():
            run = pipeline.bind(candidates_of(sdpa.BACKEND, spec)[0][0], spec)
        plans.put(key, run)
    result: Result = run(call)
    return result


def _call_of(*tensors: Any) -> Call:
    query, key, value, mask = tensors
    mask = None if mask is None else from_edges(mask, key.shape[2])
    return reference.without_hidden_keys(Call(query, key, value, mask))


def _head(call: Call, sample: int, kv_head: int) -> Call:
    return split.part(
        split.part(call, split.BATCH, sample, sample + 1), split.HEADS, kv_head, kv_head + 1
    )


def _query_head(call: Call, sample: int, head: int) -> Call:
    kv_head, member = divmod(head, call.query.shape[1] // call.key.shape[1])
    some, own = _head(call, sample, kv_head), slice(member, member + 1)
    mask = some.mask if some.mask is None or some.mask.shape[1] == 1 else some.mask[:, own]
    return Call(some.query[:, own], some.key, some.value, mask)


def mend_output(rules: Rules, *tensors: Any) -> torch.Tensor:
    out, lse = tensors[4:]

    def exact(call: Call, causal: bool = False) -> Result:
        return _exactly(rules, call, causal, lse is not None)

    def redo(right: Result, *place: Any) -> None:
        out[place] = right.out[0, 0].to(out.dtype)
        if right.lse is not None:
            lse[place] = right.lse[0, 0]

    with torch.no_grad(), intercept.not_intercepting():
        call = _call_of(*tensors[:4])
        if state.is_capturing(out.device):  # nothing can be learnt, so all of it is redone
            errors = out.new_zeros(out.shape[:2], dtype=torch.float32)
            is_over, to_redo = errors == 0, torch.ones(*out.shape[:2], 1, device="cpu") > 0
        else:
            errors, is_over, blocks = reference.judge_output(call, Result(out, lse), rules, exact)
            to_redo = (blocks | is_over[..., None]).cpu()
        for place in to_redo.any(2).nonzero().tolist():
            head, blocks = _query_head(call, *place), to_redo[tuple(place)]
            if blocks.all():
                redo(exact(head, rules.causal), *place)
                continue
            rows = blocks.repeat_interleave(BLOCK)[: out.shape[2]].nonzero()[:, 0].to(out.device)
            redo(exact(reference.with_rows(head, rows[None, None], rules.causal)), *place, rows)
        return torch.stack([errors.masked_fill(is_over, 0.0), is_over], 2).flatten(0, 1)


def mend_gradients(rules: Rules, *tensors: Any) -> torch.Tensor:
    out, lse, gradient, *found = tensors[4:]
    call = _call_of(*tensors[:4])
    group = call.query.shape[1] // call.key.shape[1]
    with torch.no_grad(), state.without_autocast(), intercept.not_intercepting():
        is_over = reference.judge_gradients(call, Result(out, lse), gradient, found, rules)
        for place in is_over.nonzero().tolist():
            some = _head(call, *place)
            leaves = [x.detach().requires_grad_() for x in some.tensors]
            upstream = _head(call.with_tensors(gradient, call.key, call.value), *place).query
            with timing.own_autograd(), torch.enable_grad():
                right = _exactly(rules, some.with_tensors(*leaves), rules.causal, False)
                gradients = torch.autograd.grad(right.out, leaves, upstream)
            for target, each in zip(_head(Call(*found), *place).tensors, gradients, strict=True):
                target.copy_(each)
        return torch.stack([0.0 * is_over, group * is_over], 2).flatten(0, 1)
