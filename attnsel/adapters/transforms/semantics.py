"""Transforms that give a kernel SDPA's meaning at the edges: scales, causality and empty rows."""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.core.request import Request, Result, Run, joined
from attnsel.masks import convert
from attnsel.masks.types import Dense

_ABSORBING = -1e6  # a row of such a bias swallows the scores, in torch too


def nothing_to_attend(run: Run, request: Request) -> Result:
    """Zeros that stay in the graph, for a call without queries, keys or channels."""
    rows = request.query.shape[:3]
    zero = sum(x[:0].sum() for x in request.tensors)
    out = request.query.new_zeros(*rows, request.value.shape[3]) + zero
    lse = out.new_full(rows, -torch.inf, dtype=torch.float32) if request.return_lse else None
    return Result(out, lse)


def make_scale_positive(run: Run, request: Request) -> Result:
    """Fused kernels take the maximum and hide keys before they scale."""
    scale = request.softmax_scale
    return run(replace(request, query=request.query * (-1 if scale else 0), scale=-scale or 1.0))


def square_causal(run: Run, request: Request) -> Result:
    """Top-left causal: the keys past the last query are unseen, and later queries see all."""
    side = min(request.query.shape[2], request.key.shape[2])
    parts = [run(request.with_tensors(*(x[:, :, :side] for x in request.tensors)))]
    if request.query.shape[2] > side:
        parts.append(run(replace(request, query=request.query[:, :, side:], is_causal=False)))
    return joined(parts, 2)


def merge_causal(run: Run, request: Request) -> Result:
    """No kernel takes both a mask and `is_causal`."""
    mask = convert.with_causal(request.attn_mask, range(request.query.shape[2]), request.key)
    return run(replace(request, mask=Dense(mask), is_causal=False))


def zero_empty_rows(run: Run, request: Request) -> Result:
    """A query that sees no key attends to all, and its result is then replaced by zeros."""
    assert request.mask is not None
    mask, empty = convert.open_empty_rows(request.mask.tensor)
    result = run(replace(request, mask=Dense(mask, empty_rows=False)))
    lse = None if result.lse is None else torch.where(empty[..., 0], -torch.inf, result.lse)
    return Result(torch.where(empty, 0.0, result.out), lse)


def narrow_bias(run: Run, request: Request) -> Result:
    """Cast a bias to the query's dtype, less each row's largest value, which softmax ignores.

    The values that carry weight are then near zero, where a 16-bit float is precise.
    """
    assert request.mask is not None
    bias = request.mask.tensor
    top = bias.detach().amax(-1, keepdim=True)
    shift = torch.where(top > _ABSORBING, top, 0.0)
    narrow = convert.additive(bias - shift, request.query.dtype)
    result = run(replace(request, mask=Dense(narrow, request.mask.empty_rows)))
    return result if result.lse is None else Result(result.out, result.lse + shift[..., 0].float())
