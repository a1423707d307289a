"""Exact ways round SageAttention's faults. `adapters/known_faults.py` says when each applies."""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.core.request import Request, Result, Run

_BLOCK = 64
_VALUE_PEAK = 512  # a block of such values still sums within float16
_NEGLIGIBLE = 0.004  # a third of Sage's own error


def _for_each_query_head(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    return tensor.repeat_interleave(request.query.shape[1] // request.key.shape[1], 1)


def scale_values(run: Run, request: Request) -> Result:
    """Divide each head's values by a power of two, and multiply the result by it."""
    value = request.value
    peak = torch.linalg.vector_norm(value, torch.inf, dim=(2, 3), keepdim=True).float()
    factor = (peak / _VALUE_PEAK).log2().ceil().clamp_min(0).exp2().to(value.dtype)
    out = run(replace(request, value=value / factor)).out
    return Result(out * _for_each_query_head(factor, request))


def zero_silent_channels(run: Run, request: Request) -> Result:
    silent = torch.linalg.vector_norm(request.value, torch.inf, dim=2, keepdim=True) == 0
    return Result(run(request).out.masked_fill_(_for_each_query_head(silent, request), 0.0))


def renormalise(run: Run, request: Request) -> Result:
    """Attending to ones measures the share of the softmax that is left for the real keys."""
    result, keys = run(request), request.key.shape[2]
    if request.is_causal or -keys % _BLOCK <= _NEGLIGIBLE * keys:
        return result
    return Result(result.out / run(replace(request, value=torch.ones_like(request.value))).out)


def fill_one_tile(run: Run, request: Request) -> Result:
    """Softmax is the same over several copies of every key. Causal rows never see a copy."""
    query, copies = request.query, -(-_BLOCK // request.key.shape[2])
    if copies == 1:
        return run(request)
    key, value = (x.repeat(1, 1, copies, 1) for x in (request.key, request.value))
    longer = query.repeat(1, 1, copies, 1) if request.is_causal else query
    return Result(run(request.with_tensors(longer, key, value)).out[:, :, : query.shape[2]])


def copy_key(run: Run, request: Request) -> Result:
    return run(replace(request, key=request.key.clone()))


def on_default_stream(run: Run, request: Request) -> Result:
    device = request.query.device
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if current == default:
        return run(request)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attnsel: SageAttention 2 cannot be captured in a CUDA graph; use fast.")
    default.wait_stream(current)
    with torch.cuda.stream(default):
        result = run(request)
    current.wait_stream(default)
    result.out.record_stream(current)
    return result
