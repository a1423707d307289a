"""Exact ways round cuDNN's faults. `adapters/known_faults.py` says when each applies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from attnsel.compat import state
from attnsel.core.call import Bind, Call, Result, Run, on_each_call
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import aligned, with_strides

TILE = 128
_SAFE_LSE = -60.0  # exp(-lse) overflows float32 below -88.7


def in_one_layout(gradient: torch.Tensor) -> torch.Tensor:
    """Dense [B, S, H, D], which most models send."""
    _, heads, rows, channels = gradient.shape
    strides = (rows * heads * channels, channels, heads * channels, 1)
    return aligned(with_strides(gradient, strides))


def fix_gradient_layout(bind: Bind, spec: CallSpec) -> Run:
    """Keep the backward on cuDNN plans that unrouted calls do not share.

    The adapter's backward gives them one layout. Where torch's own backward runs, this does.
    """
    # torch looks its plans up by the bits of dropout_p, so the float32 neighbour has its own.
    run = bind(spec._replace(dropout=spec.dropout * (1 - 2**-23) or -0.0))

    def before_backward(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return gradients if gradients[0] is None else (in_one_layout(gradients[0]), *gradients[1:])

    def transformed(call: Call) -> Result:
        result = run(call)
        if state.is_transforming():  # no hook reaches below one, but indexing's backward is dense
            return result.with_out(result.out.transpose(1, 2)[None][0].transpose(1, 2))
        if result.out.grad_fn is not None:
            result.out.grad_fn.register_prehook(before_backward)
        return result

    return transformed if spec.opaque else run


def _with_hidden_keys(bind: Bind, spec: CallSpec) -> Run:
    """Eight more keys, which no query sees."""
    run = bind(spec.with_dense_mask())

    def transformed(call: Call) -> Result:
        key, value = (F.pad(x, (0, 0, 0, 8)) for x in (call.key, call.value))
        mask = key.new_ones(1, 1, 1, 1, dtype=torch.bool) if call.mask is None else call.mask
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask = F.pad(mask.expand(-1, -1, -1, call.key.shape[2]), (0, 8), value=hidden)
        return run(Call(call.query, key, value, mask, kept=call.kept))

    return transformed


def pad_one_key(bind: Bind, spec: CallSpec) -> Run:
    run, padded = bind(spec), _with_hidden_keys(bind, spec)
    return lambda call: padded(call) if call.key.shape[2] == 1 else run(call)


def _with_centred_keys(bind: Bind, spec: CallSpec) -> Run:
    """Softmax ignores a shift of every key, and a row's lse is at least its mean logit.

    Heads whose logits are in no danger are shifted by zero, and keep every bit.
    """
    run, scale = bind(spec), spec.softmax_scale

    def transformed(call: Call) -> Result:
        (batch, kv_heads, _, _), query, kept = call.key.shape, call.query.detach(), call.kept
        groups, mean = query.shape[1] // kv_heads, call.key.detach().mean(2, keepdim=True)
        mean_logits = query @ (mean.repeat_interleave(groups, 1) * scale).mT
        shift = mean * (mean_logits.reshape(batch, kv_heads, 1, -1).amin(3, True) < _SAFE_LSE)
        centred = call.with_tensors(call.query, call.key - shift, call.value)
        if not spec.gives_lse:
            return run(centred)
        removed = (query.float() @ shift.float().repeat_interleave(groups, 1).mT)[..., 0] * scale
        if kept is not None and kept.lse is not None:
            centred.kept = Result(kept.out, kept.lse - removed)
        result = run(centred)
        return result if result.lse is None else Result(result.out, result.lse + removed)

    return transformed


def avoid_half_tile(bind: Bind, spec: CallSpec) -> Run:
    """Keep the empty half of the last tile of keys from overflowing in the backward."""
    run = bind(spec)
    if spec.causal:
        return run
    # A mask would cost half as much again.
    safe = (_with_centred_keys if spec.mask is None else _with_hidden_keys)(bind, spec)
    return lambda call: safe(call) if call.key.shape[2] % TILE == TILE // 2 else run(call)


@on_each_call
def pad_queries(run: Run, call: Call) -> Result:
    """Fill the last tile with queries whose results are dropped."""
    length = call.query.shape[2]
    if length % TILE == 0:
        return run(call)

    def padded(x: torch.Tensor, value: bool = False) -> torch.Tensor:
        return F.pad(x, (0, 0) * (x.dim() - 3) + (0, -length % TILE), value=value)

    mask, kept = call.mask, call.kept
    if mask is not None and mask.shape[2] > 1:
        mask = padded(mask, mask.dtype == torch.bool)
    if kept is not None:
        real = padded(call.query.new_ones(1, 1, length, 1, dtype=torch.bool))
        kept = kept.map(padded).only_rows(real)
    result = run(Call(padded(call.query), call.key, call.value, mask, kept=kept))
    return result.map(lambda x: x[:, :, :length])
