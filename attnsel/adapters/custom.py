"""A backend made from a user's function."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Callable

import torch

from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call, Result, forward_only
from attnsel.core.errors import UsageError
from attnsel.core.limits import Limits
from attnsel.core.spec import CallSpec


def _fingerprint(function: object) -> str:
    code = getattr(function, "__code__", None)
    parts = [getattr(function, "__qualname__", type(function).__qualname__)]
    if isinstance(code, types.CodeType):
        numbers = [each for each in code.co_consts if isinstance(each, int | float)]
        parts += [code.co_code, code.co_names, numbers]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def custom_backend(
    name: str, function: Callable[..., torch.Tensor], limits: Limits, label: str, exact: bool
) -> Backend:
    def run(spec: CallSpec, call: Call) -> Result:
        output = function(
            *call.tensors,
            attn_mask=call.mask,
            dropout_p=spec.dropout,
            is_causal=spec.causal,
            scale=spec.softmax_scale,
            enable_gqa=spec.grouped,
        )
        expected = (*call.query.shape[:3], call.value.shape[3])
        if not isinstance(output, torch.Tensor) or output.shape != expected:
            got = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
            raise UsageError(f"Backend {name} returned {got}; SDPA returns {list(expected)}.")
        if call.needs_gradient and not output.requires_grad:
            raise UsageError(
                f"Backend {name} returned no gradient in training. "
                "Give it a backward, or register it with limits=Limits(backward=False)."
            )
        # Mending writes to the output, which may be a view of an input.
        return Result(output if spec.max_error is None else output.clone())

    kernel = Kernel(
        forward_only(run),
        "registered function",
        aligned=False,
        wide_bias=True,
        second_derivatives="raises",
    )
    return Backend(
        name,
        label,
        lambda platform, spec: limits,
        lambda platform, spec: kernel,
        exact=exact,
        max_error=lambda spec: spec.max_error,
        composite=True,
        competes="everywhere",
        fingerprint=_fingerprint(function),
    )
