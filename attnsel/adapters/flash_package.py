"""Calling the packages of FlashAttention 2, 3 and 4, whose forwards take the same keywords."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from attnsel.adapters import sdpa_flash
from attnsel.core.backend import Kernel
from attnsel.core.call import Call, Gradients, Passes, Result
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import aligned, tokens_of
from attnsel.masks.segments import Segments

Backward = Callable[..., object]
"""Takes dout, q, k, v, out and lse, then dq, dk and dv to fill, and the forward's keywords."""


class _Form(NamedTuple):
    """How the packages take a batch, or sequences that lie end to end."""

    forward: str
    to_package: Callable[[torch.Tensor], torch.Tensor]
    from_package: Callable[[torch.Tensor], torch.Tensor]


def _swapped(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2)


_BATCH = _Form("flash_attn_func", _swapped, _swapped)
_VARLEN = _Form("flash_attn_varlen_func", tokens_of, lambda x: _swapped(x[None]))


def _bind(module: ModuleType, form: _Form, backward_op: Backward | None, spec: CallSpec) -> Passes:
    function = getattr(module, form.forward)
    # The public forward does not give out the seed of its dropout.
    has_backward = spec.training and backward_op is not None and not spec.dropout
    options: dict[str, Any] = {"softmax_scale": spec.softmax_scale, "causal": spec.causal}
    options["deterministic"] = spec.deterministic
    # Only where they are needed, since not every version has them.
    extras: dict[str, Any] = {"dropout_p": spec.dropout} if spec.dropout else {}
    if computes_lse := has_backward or spec.return_lse:
        extras["return_attn_probs"] = True

    def lengths(call: Call) -> dict[str, Any]:
        return call.structure.lengths() if isinstance(call.structure, Segments) else {}

    def forward(call: Call) -> Result:
        found = function(*map(form.to_package, call.tensors), **lengths(call), **options, **extras)
        out = form.from_package(found[0] if isinstance(found, tuple) else found)
        if not computes_lse:
            return Result(out)
        lse = found[1].detach().reshape(out.shape[:3])
        return Result(out, lse if spec.gives_lse else None, (lse,))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        assert backward_op is not None
        (lse,) = result.state or (result.packed_lse(),)
        saved = [form.to_package(aligned(x)) for x in (*call.tensors, result.out)]
        found = [torch.empty_like(x) for x in saved[:3]]
        lse = lse[0] if form is _VARLEN else lse
        backward_op(form.to_package(gradient), *saved, lse, *found, **lengths(call), **options)
        return list(map(form.from_package, found))

    return Passes(forward, backward if has_backward else None)


def kernel(
    module: ModuleType,
    source: str,
    tags: tuple[str, ...],
    backward: Backward | None = None,
    varlen_backward: Backward | None = None,
) -> Kernel:
    return Kernel(
        functools.partial(_bind, module, _BATCH, backward),
        source,
        sdpa_flash.HEAD_DIMS,
        tags=tags,
        bind_varlen=functools.partial(_bind, module, _VARLEN, varlen_backward),
        uneven_causal=False,
    )
