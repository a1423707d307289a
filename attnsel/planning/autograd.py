"""The one autograd.Function, under which any kernel's forward and backward run."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.core.call import Call, Passes, Result
from attnsel.core.tensors import with_strides


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, call: Call, *tensors: torch.Tensor) -> Any:
        """`tensors` are the call's q, k and v once more, for autograd to see."""
        kept = call.kept
        result = passes.forward(call) if kept is None else kept.map(torch.Tensor.detach)
        saved = (*tensors, call.mask, result.out, result.lse, *result.state)
        ctx.save_for_backward(*saved)
        ctx.strides = [None if x is None else x.stride() for x in saved]
        ctx.backward_of_kernel, ctx.structure = passes.backward, call.structure
        ctx.set_materialize_grads(False)
        if result.lse is not None:
            ctx.mark_non_differentiable(result.lse)
        return result.out, result.lse

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _: None) -> Any:
        if gradient is None:
            return None, None, None, None, None
        # An offloader may hand them back in another layout than the plan was made for.
        query, key, value, mask, out, lse, *state = (
            x if x is None or x.stride() == strides else with_strides(x, strides)
            for x, strides in zip(ctx.saved_tensors, ctx.strides, strict=True)
        )
        call = Call(query, key, value, mask, ctx.structure)
        return None, None, *ctx.backward_of_kernel(call, Result(out, lse, state), gradient)


def with_backward(passes: Passes, call: Call) -> Result:
    if not call.needs_gradient:
        return passes.forward(call)
    return Result(*_Attention.apply(passes, call, call.query, call.key, call.value))  # type: ignore[no-untyped-call]
