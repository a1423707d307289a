"""The one autograd.Function, under which any kernel's forward and backward run."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from attnsel.compat import saved_tensors
from attnsel.core.call import Call, Passes, Result, Run


class _Thread(threading.local):
    forward: Callable[[Run, Call], Result] | None = None
    """While a plan runs in a checkpoint, it stands in for each pair's forward."""


this_thread = _Thread()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, call: Call, *tensors: torch.Tensor) -> Any:
        """`tensors` are the call's q, k and v once more, for autograd to see."""
        kept = call.kept
        result = passes.forward(call) if kept is None else kept.map(torch.Tensor.detach)
        saved = (*tensors, call.mask, result.out, result.lse, *result.state)
        ctx.save_for_backward(*saved)
        ctx.rest = passes.backward, call.structure, saved_tensors.layouts_if_hooked(saved)
        if result.lse is not None:
            ctx.mark_non_differentiable(result.lse)
        return result.out, result.lse

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: None) -> Any:
        (backward, structure, layouts), saved = ctx.rest, ctx.saved_tensors
        query, key, value, mask, out, lse, *state = (
            map(saved_tensors.in_layout, saved, layouts) if layouts else saved
        )
        call = Call(query, key, value, mask, structure)
        return None, None, *backward(call, Result(out, lse, state), gradient)


# `apply` itself only adds what torch.func needs, and no plan under a transform comes here.
_apply: Any = super(torch.autograd.Function, _Attention).apply


def with_backward(passes: Passes, call: Call) -> Result:
    if this_thread.forward is not None:
        passes = passes._replace(forward=functools.partial(this_thread.forward, passes.forward))
    if not call.needs_gradient:
        return passes.forward(call)
    return Result(*_apply(passes, call, call.query, call.key, call.value))


def with_own_backward(forward: Run, call: Call) -> Result:
    """For a kernel whose forward autograd follows."""
    with saved_tensors.keeping_layouts():
        return forward(call)
