"""Exact ways round SageAttention's faults. `adapters/known_faults.py` says when each applies."""

from __future__ import annotations

import torch

from attnsel.core.call import Bind, Call, Result, Run, on_each_call
from attnsel.core.spec import CallSpec

_BLOCK = 64
_VALUE_PEAK = 512  # a block of such values still sums within float16
_NEGLIGIBLE = 0.004  # a third of Sage's own error


def _for_each_query_head(tensor: torch.Tensor, call: Call) -> torch.Tensor:
    return tensor.repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)


@on_each_call
def scale_values(run: Run, call: Call) -> Result:
    """Divide each head's values by a power of two, and multiply the result by it."""
    value = call.value
    peak = torch.linalg.vector_norm(value, torch.inf, dim=(2, 3), keepdim=True).float()
    factor = (peak / _VALUE_PEAK).log2().ceil().clamp_min(0).exp2().to(value.dtype)
    out = run(call.with_tensors(call.query, call.key, value / factor)).out
    return Result(out * _for_each_query_head(factor, call))


@on_each_call
def zero_silent_channels(run: Run, call: Call) -> Result:
    silent = torch.linalg.vector_norm(call.value, torch.inf, dim=2, keepdim=True) == 0
    return Result(run(call).out.masked_fill_(_for_each_query_head(silent, call), 0.0))


def renormalise(bind: Bind, spec: CallSpec) -> Run:
    """Attending to ones measures the share of the softmax that is left for the real keys."""
    run = bind(spec)

    def transformed(call: Call) -> Result:
        result, keys = run(call), call.key.shape[2]
        if spec.causal or -keys % _BLOCK <= _NEGLIGIBLE * keys:
            return result
        ones = call.with_tensors(call.query, call.key, torch.ones_like(call.value))
        return Result(result.out / run(ones).out)

    return transformed


def fill_one_tile(bind: Bind, spec: CallSpec) -> Run:
    """Softmax is the same over several copies of every key. Causal rows never see a copy."""
    run = bind(spec)

    def transformed(call: Call) -> Result:
        query, copies = call.query, -(-_BLOCK // call.key.shape[2])
        if copies == 1:
            return run(call)
        key, value = (x.repeat(1, 1, copies, 1) for x in (call.key, call.value))
        longer = query.repeat(1, 1, copies, 1) if spec.causal else query
        return Result(run(call.with_tensors(longer, key, value)).out[:, :, : query.shape[2]])

    return transformed


@on_each_call
def copy_key(run: Run, call: Call) -> Result:
    return run(call.with_tensors(call.query, call.key.clone(), call.value))


@on_each_call
def on_default_stream(run: Run, call: Call) -> Result:
    device = call.query.device
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if current == default:
        return run(call)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attnsel: SageAttention 2 cannot be captured in a CUDA graph; use fast.")
    default.wait_stream(current)
    with torch.cuda.stream(default):
        result = run(call)
    current.wait_stream(default)
    result.out.record_stream(current)
    return result
