"""Checking SDPA's arguments, and bringing a call to 4-D tensors with a typed mask."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from attnsel.compat import state
from attnsel.core.errors import UsageError
from attnsel.core.request import Request
from attnsel.masks import convert
from attnsel.masks.types import Dense, KeyMask, is_key_mask

_NAMES = ("query", "key", "value", "attn_mask")


def _mismatch(request: Request, problem: str) -> UsageError:
    named = zip(_NAMES, (*request.tensors, request.attn_mask), strict=True)
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in named if x is not None)
    return UsageError(f"{problem} Got {shapes}; the layout is [batch, heads, length, dim].")


def _check_tensors(request: Request) -> None:
    device, mask = request.query.device, request.attn_mask
    for name, tensor in zip(_NAMES, request.tensors, strict=False):
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UsageError(f"{name} is {tensor.dtype}; pass float16, bfloat16 or float32.")
        if tensor.dim() < 2:
            raise UsageError(f"{name} has shape {list(tensor.shape)}; pass [..., length, dim].")
        if tensor.device != device:
            raise UsageError(f"{name} is on {tensor.device} and query on {device}; move it.")
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise UsageError(f"attn_mask is {mask.dtype}; pass mask.bool(), or floats to add.")
    if mask is not None and mask.device != device:
        raise UsageError(f"attn_mask is on {mask.device} and query on {device}; move it.")


def leading_shape(request: Request) -> torch.Size:
    """The batch and head dims of the result."""
    query, key, value = request.tensors
    leading = query.shape[:-2]
    others = [key.shape[:-2], value.shape[:-2]]
    if others[0] == leading and others[1] == leading:
        return leading
    divides = all(shape and leading and leading[-1] % max(shape[-1], 1) == 0 for shape in others)
    if request.enable_gqa:
        if not divides:
            raise _mismatch(request, "The key and value heads must divide the query heads.")
        others = [torch.Size((*shape[:-1], 1)) for shape in others]
    try:
        return torch.Size(torch.broadcast_shapes(leading, *others))
    except RuntimeError:
        grouped = divides and not request.enable_gqa and key.shape[-3] != query.shape[-3]
        advice = " For grouped heads, pass enable_gqa=True." if grouped else ""
        raise _mismatch(request, f"The batch or head sizes differ.{advice}") from None


def validate(request: Request) -> torch.Size:
    """Raise unless the call means something. Returns the batch and head dims of its result."""
    _check_tensors(request)
    leading, (query, key, value), mask = leading_shape(request), request.tensors, request.attn_mask
    if query.shape[-1] != key.shape[-1]:
        raise _mismatch(request, "query and key must have the same head dim.")
    if key.shape[-2] != value.shape[-2]:
        raise _mismatch(request, "key and value must have the same length.")
    if not 0 <= request.dropout_p <= 1:
        raise UsageError(f"dropout_p is {request.dropout_p}; pass a value from 0 to 1.")
    if mask is not None:
        scores = (*leading, query.shape[-2], key.shape[-2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > len(scores) or any(size not in (1, full) for size, full in sizes):
            advice = " For key padding, pass mask[:, None, None, :]." if mask.dim() == 2 else ""
            raise _mismatch(request, f"attn_mask must broadcast to {list(scores)}.{advice}")
    return leading


def cast_like_autocast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def _four_dims(tensor: torch.Tensor, batch: torch.Size, heads: int) -> torch.Tensor:
    if tensor.shape[:-2] == (*batch, heads) and len(batch) == 1:
        return tensor
    rows, columns = tensor.shape[-2:]
    return tensor.expand(*batch, heads, rows, columns).reshape(batch.numel(), heads, rows, columns)


def _typed(mask: torch.Tensor, keys: int) -> Dense:
    """The mask's type, as far as its shape and dtype show."""
    mask = cast_like_autocast(convert.compact(mask), state.autocast_dtype(mask.device.type))
    return KeyMask(mask.expand(-1, 1, 1, keys)) if is_key_mask(mask) else Dense(mask)


def normalise(request: Request) -> tuple[Request, tuple[int, ...]]:
    """The call as every later stage wants it, and the shape of SDPA's result."""
    leading = validate(request)
    (query, key, value), mask = request.tensors, request.attn_mask
    shape = (*leading, query.shape[-2], value.shape[-1])
    is_regular = (
        query.dim() == key.dim() == value.dim() == 4
        and query.shape[:2] == leading
        and key.shape[:2] == value.shape[:2]
        and len(key) == len(query)
        and (request.enable_gqa or key.shape[1] == query.shape[1])
        and not (mask is not None and mask.is_cpu and mask.dim() not in (2, 4))
    )
    if mask is not None and mask.dim() < len(shape):
        mask = mask[(None,) * (len(shape) - mask.dim())]
    if len(leading) < 2 and not (leading and request.enable_gqa):  # there is no head dim
        query, key, value = query.unsqueeze(-3), key.unsqueeze(-3), value.unsqueeze(-3)
        mask = None if mask is None else mask.unsqueeze(-3)
        leading = torch.Size((*leading, 1))

    batch, heads = leading[:-1], leading[-1]
    key_heads, value_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in (key, value))
    query = _four_dims(query, batch, heads)
    key, value = _four_dims(key, batch, key_heads), _four_dims(value, batch, value_heads)
    if key_heads != value_heads:
        kv_heads = math.lcm(key_heads, value_heads)
        key = key.repeat_interleave(kv_heads // key_heads, 1)
        value = value.repeat_interleave(kv_heads // value_heads, 1)
    if mask is not None and mask.dim() != 4:
        mask = _four_dims(mask, batch, mask.shape[-3])
    has_scores = 0 not in (*query.shape[:3], key.shape[2])
    typed = _typed(mask, key.shape[2]) if mask is not None and has_scores else None
    normal = replace(
        request,
        query=query,
        key=key,
        value=value,
        mask=typed,
        enable_gqa=True,
        reshaped=not is_regular,
    )
    return normal, shape
