"""Transforms that give a kernel SDPA's meaning at the edges: scales, causality and empty rows."""

from __future__ import annotations

import torch

from attnsel.core.call import Bind, Call, Result, Run, joined, on_each_call
from attnsel.core.spec import CallSpec
from attnsel.masks import convert

ABSORBING = -1e6  # a row of such a bias swallows the scores, in torch too


def nothing_to_attend(bind: Bind, spec: CallSpec) -> Run:
    """Zeros that stay in the graph, for a call without queries, keys or channels."""

    def run(call: Call) -> Result:
        rows = call.query.shape[:3]
        zero = sum(x[:0].sum() for x in call.tensors)
        out = call.query.new_zeros(*rows, call.value.shape[3]) + zero
        lse = out.new_full(rows, -torch.inf, dtype=torch.float32) if spec.gives_lse else None
        return Result(out, lse)

    return run


def make_scale_positive(bind: Bind, spec: CallSpec) -> Run:
    """Fused kernels take the maximum and hide keys before they scale."""
    scale = spec.softmax_scale
    run = bind(spec.remade([spec.query_shape, None, None])._replace(scale=-scale or 1.0))
    factor = -1 if scale else 0
    return lambda call: run(call.with_tensors(call.query * factor, call.key, call.value))


def square_causal(bind: Bind, spec: CallSpec) -> Run:
    """Top-left causal: the keys past the last query are unseen, and later queries see all."""
    causal, full = bind(spec), bind(spec._replace(causal=False))

    def run(call: Call) -> Result:
        side = min(call.query.shape[2], call.key.shape[2])
        parts = [causal(call.with_tensors(*(x[:, :, :side] for x in call.tensors)))]
        if call.query.shape[2] > side:
            parts.append(full(call.with_tensors(call.query[:, :, side:], call.key, call.value)))
        return joined(parts, 2)

    return run


def merge_causal(bind: Bind, spec: CallSpec) -> Run:
    """No kernel takes both a mask and `is_causal`."""
    run = bind(spec.with_dense_mask(empty_rows=True))

    def transformed(call: Call) -> Result:
        rows = torch.arange(call.query.shape[2], device=call.query.device)
        return run(call.with_mask(convert.with_causal(call.mask, rows, call.key), call.kept))

    return transformed


def zero_empty_rows(bind: Bind, spec: CallSpec) -> Run:
    """A query that sees no key attends to all, and its result is then replaced by zeros."""
    assert spec.mask is not None
    run = bind(spec._replace(mask=spec.mask._replace(empty_rows=False)))

    def transformed(call: Call) -> Result:
        assert call.mask is not None
        mask, empty = convert.open_empty_rows(call.mask)
        result = run(call.with_mask(mask, call.kept and call.kept.only_rows(~empty)))
        lse = None if result.lse is None else torch.where(empty[..., 0], -torch.inf, result.lse)
        return Result(torch.where(empty, 0.0, result.out), lse, measured=result.measured)

    return transformed


@on_each_call
def narrow_bias(run: Run, call: Call) -> Result:
    """Cast a bias to the query's dtype, less each row's largest value, which softmax ignores.

    The values that carry weight are then near zero, where a 16-bit float is precise.
    """
    assert call.mask is not None
    top = call.mask.detach().amax(-1, keepdim=True)
    shift = torch.where(top > ABSORBING, top, 0.0)
    result = run(call.with_mask(convert.additive(call.mask - shift, call.query.dtype)))
    return result if result.lse is None else Result(result.out, result.lse + shift[..., 0].float())
