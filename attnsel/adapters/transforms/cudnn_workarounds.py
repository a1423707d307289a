"""Exact ways round cuDNN's faults. `adapters/known_faults.py` says when each applies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from attnsel.adapters.transforms.layout import is_aligned, packed_copy
from attnsel.compat import state
from attnsel.core.request import Request, Result, Run
from attnsel.masks.types import Dense

TILE = 128
_SAFE_LSE = -60.0  # exp(-lse) overflows float32 below -88.7


def _in_one_layout(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """Dense [B, S, H, D], which most models send."""
    gradient, *others = gradients
    if gradient is None or (gradient.transpose(1, 2).is_contiguous() and is_aligned(gradient)):
        return gradients
    return packed_copy(gradient.transpose(1, 2)).transpose(1, 2), *others


def fix_gradient_layout(run: Run, request: Request) -> Result:
    """Give the backward one layout, on cuDNN plans that unrouted calls do not share."""
    is_transformed = state.is_transforming()  # vmap hides whether a tensor needs a gradient
    if not (request.needs_gradient or is_transformed):
        return run(request)
    # torch looks its plans up by the bits of dropout_p, so the float32 neighbour has its own.
    result = run(replace(request, dropout_p=request.dropout_p * (1 - 2**-23) or -0.0))
    if is_transformed:  # no hook reaches below a transform, but indexing's backward is dense
        return Result(result.out.transpose(1, 2)[None][0].transpose(1, 2), result.lse)
    if result.out.grad_fn is not None:
        result.out.grad_fn.register_prehook(_in_one_layout)
    return result


def _with_hidden_keys(request: Request) -> Request:
    """Eight more keys, which no query sees."""
    key, value = (F.pad(x, (0, 0, 0, 8)) for x in (request.key, request.value))
    if request.mask is None:
        mask = Dense(request.key.new_ones(1, 1, 1, 1, dtype=torch.bool), empty_rows=False)
    else:
        mask = Dense(request.mask.tensor, request.mask.empty_rows)
    hidden = False if mask.tensor.dtype == torch.bool else -torch.inf
    mask.tensor = F.pad(mask.tensor.expand(-1, -1, -1, request.key.shape[2]), (0, 8), value=hidden)
    return replace(request, key=key, value=value, mask=mask, is_causal=False)


def pad_one_key(run: Run, request: Request) -> Result:
    return run(_with_hidden_keys(request) if request.key.shape[2] == 1 else request)


def _run_with_centred_keys(run: Run, request: Request) -> Result:
    """Softmax ignores a shift of every key, and a row's lse is at least its mean logit.

    Heads whose logits are in no danger are shifted by zero, and keep every bit.
    """
    batch, kv_heads, _, head_dim = request.key.shape
    mean = request.key.detach().mean(2, keepdim=True)
    per_head = mean.repeat_interleave(request.query.shape[1] // kv_heads, 1)
    mean_logits = (request.query.detach() @ (per_head * request.softmax_scale).mT)[..., 0]
    in_danger = mean_logits.reshape(batch, kv_heads, 1, -1).amin(3, keepdim=True) < _SAFE_LSE
    result = run(replace(request, key=request.key - mean * in_danger))
    if result.lse is None:
        return result
    shift = (mean * in_danger).float().repeat_interleave(per_head.shape[1] // kv_heads, 1)
    logits = request.query.detach().float() @ shift.view(batch, -1, head_dim, 1)
    return Result(result.out, result.lse + logits[..., 0] * request.softmax_scale)


def avoid_half_tile(run: Run, request: Request) -> Result:
    """Keep the empty half of the last tile of keys from overflowing in the backward."""
    if request.key.shape[2] % TILE != TILE // 2 or request.is_causal:
        return run(request)
    if request.mask is None:  # a mask would cost half as much again
        return _run_with_centred_keys(run, request)
    return run(_with_hidden_keys(request))


def pad_queries(run: Run, request: Request) -> Result:
    """Fill the last tile with queries whose results are dropped."""
    length = request.query.shape[2]
    if length % TILE == 0:
        return run(request)
    rows = (0, 0, 0, -length % TILE)
    padded = replace(request, query=F.pad(request.query, rows))
    if request.mask is not None and request.mask.tensor.shape[2] > 1:
        mask = F.pad(request.mask.tensor, rows, value=request.mask.tensor.dtype == torch.bool)
        padded.mask = Dense(mask, request.mask.empty_rows)
    result = run(padded)
    return Result(
        result.out[:, :, :length], None if result.lse is None else result.lse[..., :length]
    )
