"""`on_nonfinite`: running a call again in float32, or saying where NaN first appeared."""

from __future__ import annotations

import math

import torch

from attnsel.core import torch_private
from attnsel.core.call import dtype_name
from attnsel.core.errors import NonFiniteError, UsageError
from attnsel.core.inputs import Arguments
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.record import Record
from attnsel.dispatch.run import run_call
from attnsel.dispatch.select import Choice
from attnsel.dispatch.site import Site


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return True
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            "on_nonfinite waits for each result, which a CUDA graph cannot. Turn it off."
        )
    with torch_private.without_dispatch_modes():
        values = torch.cat([x.flatten() for x in tensor.unbind()]) if tensor.is_nested else tensor
        return all(map(math.isfinite, torch.stack(values.detach().aminmax()).tolist()))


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


def _error(layer: str, backend: str, arguments: Arguments) -> NonFiniteError:
    found = [
        _described(name, tensor)
        for name, tensor in zip(Arguments._fields, arguments[:4], strict=False)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.is_nested
    ]
    verdict = "Its inputs were finite:"
    fix = f'Pass on_nonfinite="retry", or rules={{"{layer}": "fp32"}}.'
    if any(bad for _, bad in found):
        verdict = "Its inputs were already non-finite:"
        fix = "The fault lies before this call, so no attention backend can mend it."
    lines = [f"{layer} gave NaN or infinity on {backend}. {verdict}", *(x for x, _ in found), fix]
    return NonFiniteError("\n".join(lines), layer)


def run_guarded(
    policy: Policy, arguments: Arguments, site: Site, training: bool, record: Record
) -> tuple[torch.Tensor, Choice]:
    """Run the call, record it, and act on a result that is not finite."""
    output, choice = run_call(policy, arguments, site, training)
    record.add(choice)
    if policy.on_nonfinite is None or is_finite(output):
        return output, choice
    if policy.on_nonfinite == "raise":
        raise _error(site.name, choice.backend, arguments)
    del output
    output, choice = run_call(Policy(("fp32",)), arguments, site, training)
    record.add(choice)
    record.retries += 1
    record.failed_retries += not is_finite(output)
    return output, choice
