"""`on_nonfinite`: running a call again in float32, or saying where NaN first appeared."""

from __future__ import annotations

import math

import torch

from attnsel.adapters.transforms.gradients import (
    Gradients,
    gradients_through,
    with_reviewed_gradients,
)
from attnsel.compat import state
from attnsel.core.errors import NonFiniteError, UsageError
from attnsel.core.request import Request, Result, Run
from attnsel.core.respelling import respelled
from attnsel.core.spec import FAKE, dtype_name
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.context import Context
from attnsel.planning.policy import Policy


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return True
    if state.is_capturing(tensor.device):
        raise UsageError(
            "on_nonfinite waits for each result, which a CUDA graph cannot. Turn it off."
        )
    if state.is_batched(tensor):
        raise UsageError("on_nonfinite looks at each result, which vmap forbids. Turn it off.")
    with state.without_dispatch_modes():
        values = torch.cat([x.flatten() for x in tensor.unbind()]) if tensor.is_nested else tensor
        return bool(torch.stack(values.detach().aminmax()).isfinite().all())


def _are_finite(gradients: Gradients) -> bool:
    return all(is_finite(each) for each in gradients if each is not None)


def _described(name: str, tensor: torch.Tensor) -> tuple[str, bool]:
    """Its range, and whether anything is wrong with it."""
    tensor = tensor.detach()
    finite = tensor.isfinite()
    bad = int((~finite & ((tensor != -math.inf) | (name != "attn_mask"))).sum())
    lowest = float(tensor.masked_fill(~finite, math.inf).min())
    highest = float(tensor.masked_fill(~finite, -math.inf).max())
    parts = [f"{name:9} {dtype_name(tensor.dtype)}"]
    parts += [f"from {lowest:.4g} to {highest:.4g}"] if lowest <= highest else []
    parts += [f"{bad} of {tensor.numel()} values NaN or infinite"] if bad else []
    return "  " + ", ".join(parts), bad > 0


def _error(
    what: str, caller: Caller, request: Request, gradient: torch.Tensor | None
) -> NonFiniteError:
    layer = caller.name
    names = ("query", "key", "value", "attn_mask", "gradient")
    found = [
        _described(name, tensor)
        for name, tensor in zip(names, (*request.tensors, request.attn_mask, gradient), strict=True)
        if tensor is not None and tensor.is_floating_point() and not tensor.is_nested
    ]
    verdict, fix = "Its inputs were finite:", f'Pass rules={{"{layer}": "fp32"}}.'
    if gradient is None or not request.dropout_p:
        fix = f'Pass on_nonfinite="retry", or rules={{"{layer}": "fp32"}}.'
    if any(bad for _, bad in found):
        verdict = "Its inputs were already non-finite:"
        fix = "The fault lies before this call, so no attention backend can mend it."
    fix = respelled(fix, caller.respelling)
    return NonFiniteError("\n".join([f"{what} {verdict}", *(x for x, _ in found), fix]), layer)


def run_guarded(
    first: Run,
    retry: Run,
    request: Request,
    caller: Caller,
    policy: Policy,
    context: Context,
) -> Result:
    """Run the call on `first`, and act on a result or gradients that are not finite."""
    record, layer, backend = caller.record, caller.name, ""

    def forward(request: Request) -> Result:
        nonlocal backend
        result = first(request)
        backend = result.choice.backend if result.choice else ""
        if context.opaque == FAKE or is_finite(result.out):
            return result
        if policy.on_nonfinite == "raise":
            raise _error(f"{layer} gave NaN or infinity on {backend}.", caller, request, None)
        del result
        result = retry(request)
        record.retries += 1
        record.failed_retries += not is_finite(result.out)
        return result

    def is_at_fault(gradient: torch.Tensor, gradients: Gradients) -> bool:
        """A gradient that arrives non-finite is passed on, for a loss scaler to see."""
        return not _are_finite(gradients) and is_finite(gradient)

    def backward(request: Request, gradient: torch.Tensor, _: Gradients) -> Gradients:
        if policy.on_nonfinite == "raise" or request.dropout_p:  # fp32 would drop other weights
            what = f"{layer} gave NaN or infinity in its backward on {backend}."
            raise _error(what, caller, request, gradient)
        gradients = gradients_through(retry, request, gradient)
        record.retries += 1
        record.failed_retries += not _are_finite(gradients)
        return gradients

    if context.opaque:
        return forward(request)
    return with_reviewed_gradients(is_at_fault, backward, forward, request)
