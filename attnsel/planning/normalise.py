"""Checking SDPA's arguments, and bringing a call to 4-D tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from attnsel.compat import state
from attnsel.core.call import Call, Options, Result
from attnsel.core.errors import UsageError
from attnsel.masks import convert

_NAMES = ("query", "key", "value", "attn_mask")


def _mismatch(call: Call, problem: str) -> UsageError:
    named = zip(_NAMES, (*call.tensors, call.mask), strict=True)
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in named if x is not None)
    return UsageError(f"{problem} Got {shapes}; the layout is [batch, heads, length, dim].")


def _check_tensors(call: Call) -> None:
    device, mask = call.query.device, call.mask
    for name, tensor in zip(_NAMES, call.tensors, strict=False):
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


def leading_shape(call: Call, enable_gqa: bool) -> torch.Size:
    """The batch and head dims of the result."""
    query, key, value = call.tensors
    leading = query.shape[:-2]
    others = [key.shape[:-2], value.shape[:-2]]
    if others[0] == leading and others[1] == leading:
        return leading
    divides = all(shape and leading and leading[-1] % max(shape[-1], 1) == 0 for shape in others)
    if enable_gqa:
        if not divides:
            raise _mismatch(call, "The key and value heads must divide the query heads.")
        others = [torch.Size((*shape[:-1], 1)) for shape in others]
    try:
        return torch.Size(torch.broadcast_shapes(leading, *others))
    except RuntimeError:
        grouped = divides and not enable_gqa and key.shape[-3] != query.shape[-3]
        advice = " For grouped heads, pass enable_gqa=True." if grouped else ""
        raise _mismatch(call, f"The batch or head sizes differ.{advice}") from None


def validate(call: Call, options: Options) -> torch.Size:
    """Raise unless the call means something. Returns the batch and head dims of its result."""
    _check_tensors(call)
    leading, (query, key, value), mask = (
        leading_shape(call, options.enable_gqa),
        call.tensors,
        call.mask,
    )
    if query.shape[-1] != key.shape[-1]:
        raise _mismatch(call, "query and key must have the same head dim.")
    if key.shape[-2] != value.shape[-2]:
        raise _mismatch(call, "key and value must have the same length.")
    if not 0 <= options.dropout_p <= 1:
        raise UsageError(f"dropout_p is {options.dropout_p}; pass a value from 0 to 1.")
    if mask is not None:
        scores = (*leading, query.shape[-2], key.shape[-2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > len(scores) or any(size not in (1, full) for size, full in sizes):
            advice = " For key padding, pass mask[:, None, None, :]." if mask.dim() == 2 else ""
            raise _mismatch(call, f"attn_mask must broadcast to {list(scores)}.{advice}")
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


def _is_regular(call: Call, options: Options, leading: torch.Size) -> bool:
    """It is in a form that torch gives to its fused kernels."""
    query, key, value, mask = call.query, call.key, call.value, call.mask
    return bool(
        query.dim() == key.dim() == value.dim() == 4
        and query.shape[:2] == leading
        and key.shape[:2] == value.shape[:2]
        and key.shape[0] == query.shape[0]
        and (options.enable_gqa or key.shape[1] == query.shape[1])
        and not (mask is not None and mask.is_cpu and mask.dim() not in (2, 4))
    )


def _in_four_dims(call: Call, options: Options, leading: torch.Size) -> Call:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if mask is not None and mask.dim() < len(leading) + 2:
        mask = mask[(None,) * (len(leading) + 2 - mask.dim())]
    if len(leading) < 2 and not (leading and options.enable_gqa):  # there is no head dim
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
    if 0 in (*query.shape[:3], key.shape[2]):
        mask = None
    if mask is not None:
        mask = convert.compact(mask if mask.dim() == 4 else _four_dims(mask, batch, mask.shape[-3]))
        mask = cast_like_autocast(mask, state.autocast_dtype(mask.device.type))
        if convert.is_key_mask(mask) and mask.shape[3] != key.shape[2]:
            mask = mask.expand(-1, 1, 1, key.shape[2])
    kept = call.kept and call.kept.reshaped((*query.shape[:3], value.shape[3]))
    return Call(query, key, value, mask, call.structure, kept)


class Normal:
    """A call as every later stage wants it: with 4-D tensors, and a mask without repeats."""

    def __init__(self, call: Call, options: Options) -> None:
        leading = validate(call, options)
        self.call = _in_four_dims(call, options, leading)
        is_reshaped = options.reshaped or not _is_regular(call, options, leading)
        self.options = options._replace(enable_gqa=True, reshaped=is_reshaped)
        before, after = ((*each.tensors, each.mask) for each in (call, self.call))
        self._is_unchanged = all(x is y for x, y in zip(before, after, strict=True))
        self._form = options, leading, (*leading, call.query.shape[-2], call.value.shape[-1])

    def around(self, run: Callable[..., Result]) -> Callable[..., Result]:
        """A function for calls like the original, from one whose last argument is normal."""
        options, leading, shape = self._form

        def transformed(*arguments: Any) -> Result:
            *others, call = arguments
            return run(*others, _in_four_dims(call, options, leading)).reshaped(shape)

        return run if self._is_unchanged else transformed
