"""The kernels of the flash-attn package."""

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

_UNUSED = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}


class _Form(NamedTuple):
    """The package's functions for a batch, or for sequences that lie end to end."""

    forward: str
    backward: str
    """Since version 2.7, in its module flash_attn_interface."""
    to_package: Callable[[torch.Tensor], torch.Tensor]
    from_package: Callable[[torch.Tensor], torch.Tensor]


def _swapped(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2)


_BATCH = _Form("flash_attn_func", "_wrapped_flash_attn_backward", _swapped, _swapped)
_VARLEN = _Form(
    "flash_attn_varlen_func",
    "_wrapped_flash_attn_varlen_backward",
    tokens_of,
    lambda x: _swapped(x[None]),
)


def _bind(module: ModuleType, on_nvidia: bool, form: _Form, spec: CallSpec) -> Passes:
    function = getattr(module, form.forward)
    backward_op: Any = getattr(getattr(module, "flash_attn_interface", None), form.backward, None)
    # The public forward does not give out the seed of its dropout.
    has_backward = spec.training and on_nvidia and backward_op is not None and not spec.dropout
    computes_lse = has_backward or spec.return_lse
    options = {"dropout_p": spec.dropout, "softmax_scale": spec.softmax_scale}
    options |= {"causal": spec.causal, "deterministic": spec.deterministic}

    def lengths(call: Call) -> dict[str, Any]:
        return call.structure.lengths() if isinstance(call.structure, Segments) else {}

    def forward(call: Call) -> Result:
        tensors = map(form.to_package, call.tensors)
        found = function(*tensors, **lengths(call), **options, return_attn_probs=computes_lse)
        if not computes_lse:
            return Result(form.from_package(found))
        out = form.from_package(found[0])
        lse = found[1].detach().reshape(out.shape[:3])
        return Result(out, lse if spec.gives_lse else None, (lse,))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        (lse,) = result.state or (result.packed_lse(),)
        tensors = [form.to_package(aligned(x)) for x in (gradient, *call.tensors, result.out)]
        found = [torch.empty_like(x) for x in tensors[1:4]]
        lse = lse[0] if form is _VARLEN else lse
        backward_op(*tensors, lse, *found, **lengths(call), **options, **_UNUSED)
        return list(map(form.from_package, found))

    return Passes(forward, backward if has_backward else None)


def kernel(module: ModuleType, version: str, on_nvidia: bool) -> Kernel:
    return Kernel(
        functools.partial(_bind, module, on_nvidia, _BATCH),
        f"flash-attn {version}",
        sdpa_flash.HEAD_DIMS,
        tags=("flash", "flash-attn"),
        bind_varlen=functools.partial(_bind, module, on_nvidia, _VARLEN),
        uneven_causal=False,
    )
