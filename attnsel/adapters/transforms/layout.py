"""Transforms of dtypes, heads, head dims and memory."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from attnsel.compat import intercept, state
from attnsel.core.request import Request, Result, Run


def without_interception(run: Run, request: Request) -> Result:
    with intercept.not_intercepting():
        return run(request)


def cast(compute: torch.dtype, result: torch.dtype, run: Run, request: Request) -> Result:
    """Cast as autocast would, and keep autocast from casting again."""
    with state.without_autocast():
        alike = compute == request.query.dtype == request.key.dtype == request.value.dtype
        found = run(request if alike else request.to(compute))
    return found if found.out.dtype == result else found.with_out(found.out.to(result))


def order_output(order: tuple[int, ...], run: Run, request: Request) -> Result:
    """Lay the output's dims out in this order, so that a `view` works as it does after SDPA."""
    result = run(request)
    ordered = result.out.permute(order)
    if ordered.is_contiguous():
        return result
    return result.with_out(ordered.contiguous().permute([order.index(dim) for dim in range(4)]))


def repeat_kv_heads(run: Run, request: Request) -> Result:
    groups = request.query.shape[1] // request.key.shape[1]
    key, value = (x.repeat_interleave(groups, 1) for x in (request.key, request.value))
    return run(replace(request, key=key, value=value))


def pad_head_dim(head_dim: int, run: Run, request: Request) -> Result:
    query, key, value = (
        x if x.shape[3] == head_dim else F.pad(x, (0, head_dim - x.shape[3]))
        for x in request.tensors
    )
    result = run(replace(request, query=query, key=key, value=value, scale=request.softmax_scale))
    return result.with_out(result.out[..., : request.value.shape[3]])


def are_aligned(strides: tuple[int, ...]) -> bool:
    """Every row is its own, and lies a multiple of 16 bytes from the first."""
    batch, head, row, channel = strides
    return channel == 1 and (batch | head | row) % 8 == 0 and 0 not in strides


def is_aligned(tensor: torch.Tensor) -> bool:
    return are_aligned(tensor.stride()) and int(tensor.storage_offset()) % 8 == 0


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def align(run: Run, request: Request) -> Result:
    return run(
        request.with_tensors(*(x if is_aligned(x) else packed_copy(x) for x in request.tensors))
    )
