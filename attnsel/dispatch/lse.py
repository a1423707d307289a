"""`return_lse`: giving the log-sum-exp a gradient, which no kernel does."""

from __future__ import annotations

import functools
from typing import Any

import torch

from attnsel.adapters.sdpa_math import log_sum_exp
from attnsel.compat import state
from attnsel.core.call import Call, Options, Result, Run
from attnsel.core.errors import no_second_derivatives
from attnsel.core.spec import CallSpec
from attnsel.dispatch.context import Context, RunIn
from attnsel.masks.convert import snapshot
from attnsel.planning.normalise import Normal, cast_like_autocast

DIFFERENTIATED = "differentiated"


class _Gradient(torch.autograd.Function):
    """The identity on a kernel's log-sum-exp.

    With P the attention weights, row i's log-sum-exp has the same gradient as
    scale * q_i . (P K)_i does while P is held still, and P K is attention with K for V.
    """

    @staticmethod
    def forward(ctx: Any, run: Run, scale: float, *tensors: Any) -> torch.Tensor:
        lse, query, key, mask = tensors
        ctx.run, ctx.scale = run, scale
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
            value = key.detach().requires_grad_()
            means = ctx.run(Call(query, key, value, mask)).out
        # Merging two rows that see no key sends NaN back.
        weight = torch.where(lse == -torch.inf, 0.0, gradient)[..., None] * ctx.scale
        (key_gradient,) = torch.autograd.grad(means, value, (weight * query).to(means.dtype))
        return None, None, None, (weight * means).to(query.dtype), key_gradient, None


def with_gradient(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    """The kernel runs again in backward, and only if the log-sum-exp was used."""
    normal, policy = Normal(call, options), context.policy
    query, key, mask = normal.call.query, normal.call.key, normal.call.mask
    spec = CallSpec(query.shape, causal=options.is_causal, scale=options.scale)
    if policy is None or context.opaque or (mask is not None and mask.requires_grad):
        # In ordinary torch ops, which transforms can follow and which give a mask its gradient.
        out = run(context, call, options._replace(return_lse=False)).out
        dtype = state.autocast_dtype(query.device.type)
        cast = (cast_like_autocast(x, dtype) for x in normal.call.tensors)
        lse = log_sum_exp(normal.call.with_tensors(*cast), spec)
        return Result(out, lse.reshape(out.shape[:-1]))
    result = run(context, call, options)
    if result.lse is None or not Call(query, key, key).needs_gradient:
        return result
    plain = Options(0.0, spec.causal, spec.softmax_scale, True, applied=options.applied)
    again = functools.partial(run, context.aside(policy, True), options=plain)
    tensors = (result.lse.reshape(query.shape[:3]), query, key, snapshot(mask))
    lse = _Gradient.apply(again, spec.softmax_scale, *tensors)  # type: ignore[no-untyped-call]
    return Result(result.out, lse.view(result.lse.shape))
