"""A backend made from a user's function."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Callable

import torch

from attnsel.core.backend import Backend, Kernel
from attnsel.core.errors import UsageError
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits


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
    def run(inputs: Inputs) -> torch.Tensor:
        query, key, value, mask, dropout_p, is_causal, scale = inputs
        output = function(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=inputs.grouped,
        )
        expected = (*query.shape[:3], value.shape[3])
        if not isinstance(output, torch.Tensor) or output.shape != expected:
            got = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
            raise UsageError(f"Backend {name} returned {got}; SDPA returns {list(expected)}.")
        if inputs.needs_gradient and not output.requires_grad:
            raise UsageError(
                f"Backend {name} returned no gradient in training. "
                "Give it a backward, or register it with limits=Limits(backward=False)."
            )
        return output

    kernel = Kernel(run, "registered function", plans_lengths=True)
    return Backend(
        name,
        label,
        lambda platform, call: limits,
        lambda platform, call: kernel,
        exact=exact,
        fingerprint=_fingerprint(function),
    )
