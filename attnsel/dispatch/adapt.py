"""Exact rewrites that bring a call within what a kernel takes."""

from __future__ import annotations

import functools

import torch

from attnsel.core import masks
from attnsel.core.backend import Kernel
from attnsel.core.call import Call
from attnsel.core.fitting import run_fitted
from attnsel.core.inputs import Inputs

LARGEST_GRID = 65535  # fused kernels put the batch on a grid axis of this size


@functools.cache
def _widest(names: tuple[str, ...]) -> torch.dtype:
    dtypes: list[torch.dtype] = [getattr(torch, name) for name in names]
    return functools.reduce(torch.promote_types, dtypes)


def widened(inputs: Inputs, call: Call, float32: bool = False) -> Inputs:
    """In the widest of the call's dtypes, which are those after autocast."""
    assert call.dtypes is not None
    dtype = _widest(call.dtypes + ("float32",) * float32)
    alike = dtype == inputs.query.dtype == inputs.key.dtype == inputs.value.dtype
    return inputs if alike else inputs.to(dtype)


def _run_square_causal(kernel: Kernel, inputs: Inputs) -> torch.Tensor:
    """Top-left causal: the keys past the last query are unseen, and later queries see all."""
    query, key, value = inputs[:3]
    side = min(query.shape[2], key.shape[2])
    square = inputs.with_tensors(query[:, :, :side], key[:, :, :side], value[:, :, :side])
    output = run_fitted(kernel, square)
    if query.shape[2] == side:
        return output
    rest = run_fitted(kernel, inputs._replace(query=query[:, :, side:], is_causal=False))
    return torch.cat([output, rest], 2)


def _samples(inputs: Inputs, start: int, stop: int) -> Inputs:
    query, key, value, mask = inputs[:4]
    if mask is not None and len(mask) > 1:
        inputs = inputs._replace(mask=mask[start:stop])
    return inputs.with_tensors(query[start:stop], key[start:stop], value[start:stop])


def run_adapted(kernel: Kernel, inputs: Inputs, empty_rows: bool = True) -> torch.Tensor:
    """The kernel must take the mask, if there is one. With `empty_rows`, a row may hide all."""
    query, key, value, mask = inputs[:4]
    if 0 in query.shape[:3] or 0 in value.shape:  # zeros that stay in the graph
        return query.new_zeros(*query.shape[:3], value.shape[3]) + sum(
            x[:0].sum() for x in (query, key, value)
        )
    if kernel.head_dims and len(query) > LARGEST_GRID:
        starts = range(0, len(query), LARGEST_GRID)
        parts = (_samples(inputs, start, start + LARGEST_GRID) for start in starts)
        return torch.cat([run_adapted(kernel, part, empty_rows) for part in parts])
    if inputs.scale <= 0:  # fused kernels take the maximum and hide keys before they scale
        sign = -1 if inputs.scale else 0
        inputs = inputs._replace(query=query * sign, scale=-inputs.scale or 1.0)
    if mask is None:
        uneven = inputs.is_causal and query.shape[2] != key.shape[2] and not kernel.uneven_causal
        return (_run_square_causal if uneven else run_fitted)(kernel, inputs)
    if inputs.is_causal:
        mask = masks.with_causal(mask, range(query.shape[2]), key)
        inputs, empty_rows = inputs._replace(mask=mask, is_causal=False), True
    if kernel.zeroes_empty_rows:
        return run_fitted(kernel, inputs)
    if mask.requires_grad and not inputs.query.requires_grad:
        # Otherwise torch's efficient kernel does not save what its backward needs.
        inputs = inputs._replace(query=inputs.query.detach().requires_grad_())
    mask, empty = masks.open_empty_rows(mask) if empty_rows else (mask, None)
    mask = mask.expand(-1, -1, -1, key.shape[2]).contiguous()  # cuDNN crashes on other rows
    output = run_fitted(kernel, inputs._replace(mask=mask))
    return output if empty is None else torch.where(empty, 0.0, output)
