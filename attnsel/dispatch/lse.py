"""`return_lse`: giving the log-sum-exp a gradient, which no kernel does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from attnsel.adapters.sdpa_math import log_sum_exp
from attnsel.adapters.transforms.gradients import no_second_derivatives
from attnsel.compat import state
from attnsel.core.request import Request, Result, Run
from attnsel.masks.types import Dense
from attnsel.planning.normalise import cast_like_autocast, normalise


class _Gradient(torch.autograd.Function):
    """The identity on a kernel's log-sum-exp.

    With P the attention weights, row i's log-sum-exp has the same gradient as
    scale * q_i . (P K)_i does while P is held still, and P K is attention with K for V.
    """

    @staticmethod
    def forward(ctx: Any, run: Run, options: Request, *tensors: Any) -> torch.Tensor:
        lse, query, key, mask = tensors
        ctx.run, ctx.options = run, options
        ctx.autocast = state.autocast_dtype(query.device.type)
        ctx.save_for_backward(lse, query, key, mask)
        return lse.clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            reason = "create_graph is on; the log-sum-exp has no second derivatives."
            raise no_second_derivatives("attnsel", reason, "Use torch.func.grad twice.")
        lse, query, key, mask = ctx.saved_tensors
        query, key = query.detach(), key.detach()
        with state.recomputing(query.device.type, ctx.autocast):
            value, mask = key.detach().requires_grad_(), None if mask is None else Dense(mask)
            means = ctx.run(replace(ctx.options, query=query, key=key, value=value, mask=mask)).out
        # Merging two rows that see no key sends NaN back.
        weight = torch.where(lse == -torch.inf, 0.0, gradient)[..., None] * ctx.options.scale
        (key_gradient,) = torch.autograd.grad(means, value, (weight * query).to(means.dtype))
        return None, None, None, (weight * means).to(query.dtype), key_gradient, None


def with_gradient(result: Result, request: Request, run: Run) -> Result:
    """`run` is called in backward, and only if the log-sum-exp was used."""
    assert result.lse is not None
    if not (torch.is_grad_enabled() and (request.query.requires_grad or request.key.requires_grad)):
        return result
    request, _ = normalise(request)
    nothing = torch.empty(0)
    options = Request(nothing, nothing, nothing, None, 0.0, request.is_causal, enable_gqa=True)
    options.scale = request.softmax_scale
    tensors = (result.lse.reshape(request.query.shape[:3]), request.query, request.key)
    lse = _Gradient.apply(run, options, *tensors, request.attn_mask)  # type: ignore[no-untyped-call]
    return replace(result, lse=lse.view(result.lse.shape))


def from_logits(run: Run, request: Request) -> Result:
    """In ordinary torch ops, which transforms can follow and which give a mask its gradient."""
    result = run(replace(request, return_lse=False))
    normal, shape = normalise(request)
    dtype = state.autocast_dtype(normal.query.device.type)
    normal = normal.with_tensors(*(cast_like_autocast(x, dtype) for x in normal.tensors))
    return replace(result, lse=log_sum_exp(normal).reshape(shape[:-1]))
