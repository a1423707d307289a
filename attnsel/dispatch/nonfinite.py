"""`on_nonfinite`: running a call again in float32, or saying where NaN first appeared."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from attnsel.adapters.transforms.gradients import (
    Upstream,
    gradients_through,
    with_reviewed_gradients,
)
from attnsel.compat import state
from attnsel.core.call import Call, Gradients, Options, Result
from attnsel.core.errors import NonFiniteError, UsageError
from attnsel.core.respelling import respelled
from attnsel.core.spec import FAKE, dtype_name
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.context import Context, RunIn
from attnsel.planning.policy import policy_of

GUARDED = "guarded"
_FP32 = policy_of(("fp32",))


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
    what: str, caller: Caller, call: Call, gradient: torch.Tensor | None, can_retry: bool = True
) -> NonFiniteError:
    layer = caller.name
    names = ("query", "key", "value", "attn_mask", "gradient")
    found = [
        _described(name, tensor)
        for name, tensor in zip(names, (*call.tensors, call.mask, gradient), strict=True)
        if tensor is not None and tensor.is_floating_point() and not tensor.is_nested
    ]
    verdict, fix = "Its inputs were finite:", f'Pass rules={{"{layer}": "fp32"}}.'
    if can_retry:
        fix = f'Pass on_nonfinite="retry", or rules={{"{layer}": "fp32"}}.'
    if any(bad for _, bad in found):
        verdict = "Its inputs were already non-finite:"
        fix = "The fault lies before this call, so no attention backend can mend it."
    fix = respelled(fix, caller.respelling)
    return NonFiniteError("\n".join([f"{what} {verdict}", *(x for x, _ in found), fix]), layer)


def guarded(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    """Run the call, and act on a result or gradients that are not finite."""
    assert context.policy is not None
    caller, raises, backend = context.caller, context.policy.on_nonfinite == "raise", ""
    record, in_float32 = caller.record, context.aside(_FP32, context.training)

    def retry(call: Call) -> Result:
        return run(in_float32, call.with_tensors(*call.tensors), options._replace(keeps_lse=False))

    def note_retry(is_mended: bool) -> None:
        record.count(in_float32.plans[-1:])
        record.retries += 1
        record.failed_retries += not is_mended

    def forward(call: Call) -> Result:
        nonlocal backend
        result = run(context, call, options)
        backend = context.plans[-1].choice.backend
        if context.opaque == FAKE or is_finite(result.out):
            return result
        if raises:
            record.count(context.plans)
            raise _error(f"{caller.name} gave NaN or infinity on {backend}.", caller, call, None)
        del result
        result = retry(call)
        if context.is_counted:
            note_retry(is_finite(result.out))
        return result

    def review(saved: Callable[[], Call], upstream: Upstream, gradients: Gradients) -> Gradients:
        # A gradient that arrives non-finite is passed on, for a loss scaler to see.
        if _are_finite(gradients) or not _are_finite(upstream):
            return gradients
        if raises or options.dropout_p:  # fp32 would drop other weights
            what = f"{caller.name} gave NaN or infinity in its backward on {backend}."
            gradient = next(each for each in upstream if each is not None)
            raise _error(what, caller, saved(), gradient, not options.dropout_p)
        gradients = gradients_through(retry, saved(), upstream)
        note_retry(_are_finite(gradients))
        return gradients

    return forward(call) if context.opaque else with_reviewed_gradients(review, forward, call)
