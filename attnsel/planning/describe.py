"""From a Request to its CallSpec."""

from __future__ import annotations

import functools

import torch

from attnsel.compat import ops, state
from attnsel.core.request import Request
from attnsel.core.spec import SUBCLASS, TRANSFORM, CallSpec, MaskSpec
from attnsel.masks.types import Padding


def _describe_mask(request: Request, opaque: str, reentrant: bool) -> MaskSpec:
    mask = request.mask
    assert mask is not None
    if isinstance(mask, Padding):
        return mask.spec
    tensor = mask.tensor
    batched = opaque == TRANSFORM and state.is_batched(tensor)
    gradient: bool | None = tensor.requires_grad and (reentrant or torch.is_grad_enabled())
    # Without dropout, a recompute that turns out to need the gradient may use another kernel.
    is_hidden = batched or (reentrant and request.dropout_p > 0)
    if is_hidden and not gradient and tensor.is_floating_point():
        gradient = None
    # A trace or a CUDA graph would keep what was read, and be run again with another mask.
    readable = (
        not (request.mask_read or gradient or batched or tensor.is_meta)
        and opaque in ("", TRANSFORM, SUBCLASS)
        and not state.is_capturing(tensor.device)
        and not (request.return_lse and tensor.is_floating_point())  # its offset would be lost
    )
    kind = "dense" if request.is_causal else mask.kind  # the two are merged into one mask
    return MaskSpec(kind, tensor.shape, tensor.dtype, mask.empty_rows, gradient, readable)


def describe(
    request: Request,
    training: bool,
    switches: bool = True,
    opaque: str = "",
    reentrant: bool = False,
) -> CallSpec:
    """Every call passes here, so it asks torch for as little as it can."""
    if opaque and state.is_jit_tracing():
        with state.without_jit_trace():
            return describe(request, training, switches, opaque, reentrant)
    query, key, value = request.query, request.key, request.value
    offsets = query.storage_offset() | key.storage_offset() | value.storage_offset()  # type: ignore[operator]
    device = query.device
    return CallSpec(
        query.shape,
        key.shape,
        value.shape,
        query.stride(),
        key.stride(),
        value.stride(),
        offsets % 8 > 0,
        query.dtype,
        key.dtype,
        value.dtype,
        device,
        key.device == device == value.device,
        None if request.mask is None else _describe_mask(request, opaque, reentrant),
        request.mask_read,
        request.reshaped,
        request.dropout_p,
        request.is_causal,
        request.scale is None or request.scale > 0,
        request.return_lse,
        training,
        state.autocast_dtype(device.type) if state.is_any_autocast_enabled() else None,
        (switches or training) and ops.is_deterministic(),
        ops.switches() if switches or training else (),
        opaque,
    )


def compute_dtype(spec: CallSpec, float32: bool = False) -> torch.dtype:
    """The widest of the call's dtypes after autocast."""
    dtypes: list[torch.dtype] = [getattr(torch, name) for name in spec.cast_dtypes]
    return functools.reduce(torch.promote_types, dtypes + [torch.float32] * float32)


def result_dtype(query: torch.dtype, key: torch.dtype, value: torch.dtype) -> torch.dtype:
    """Of mixed inputs the narrowest, which is the dtype that the rest of the model is in."""
    narrowest = value
    for dtype in (query, key):
        narrowest = dtype if dtype.itemsize < narrowest.itemsize else narrowest
    return narrowest
