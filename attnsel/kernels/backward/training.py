"""INT8 attention with gradients: the forward of `int8`, and the backward that suits the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnsel.kernels.backward import portable as portable_backward
from attnsel.kernels.backward.saved import Gradients, Saved
from attnsel.kernels.forward.quantise import quantise
from attnsel.kernels.forward.variants import (
    HOPPER,
    KernelKey,
    Variant,
    device_of,
    empty_output,
    first_sound,
    relative_error,
    seeded_call,
    verified_variant,
)
from attnsel.kernels.op import require_valid


class Passes(NamedTuple):
    name: str
    variant: Variant
    backward: Callable[[Saved, torch.Tensor, bool, float], Gradients]

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        keep: torch.Tensor | None,
        causal: bool,
        scale: float,
    ) -> Saved:
        output, lse = empty_output(query), query.new_empty(query.shape[:3], dtype=torch.float32)
        made = quantise(query, key, value, keep, scale, self.variant.formats)
        self.variant.attend(made, output, lse, causal, None)
        kept = (keep, made.order, made.key_counts)
        return Saved(query, made.key, made.key_scale, value, *kept, output, lse)


def _hopper_backward(saved: Saved, gradient: torch.Tensor, causal: bool, scale: float) -> Gradients:
    from attnsel.kernels.backward import hopper as hopper_backward_passes

    return hopper_backward_passes.backward(saved, gradient, causal, scale)


def passes_after(variant: Variant, deterministic: bool) -> list[Passes]:
    """Fastest first. The Hopper backward sums dQ with atomics, in an order that varies."""
    backward = functools.partial(portable_backward.backward, variant.formats)
    general = Passes("portable backward", variant, backward)
    if variant.name == HOPPER and not deterministic:
        return [Passes("Hopper backward", variant, _hopper_backward), general]
    return [general]


def _error_against_float64(passes: Passes, kernel_key: KernelKey) -> float:
    (query, key, value), keep, scale, scores = seeded_call(kernel_key)
    gradient, weights = key[:, :, : query.shape[2]].flip(3), scores.softmax(-1)
    of_weights = gradient.double() @ value.double().mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdim=True)) * scale
    expected = (
        of_scores @ key.double(),
        of_scores.mT @ query.double(),
        weights.mT @ gradient.double(),
    )
    query, key, value, gradient = (x.to(kernel_key.device) for x in (query, key, value, gradient))
    keep = None if keep is None else keep.to(kernel_key.device)
    saved = passes.forward(query, key, value, keep, kernel_key.causal, scale)
    found = passes.backward(saved, gradient, kernel_key.causal, scale)
    return float(torch.stack(list(map(relative_error, found, expected))).max())


@functools.cache
def verified_passes(
    kernel_key: KernelKey, deterministic: bool
) -> tuple[Passes | None, tuple[str, ...]]:
    """The fastest whose gradients are right on this device, and why not the others."""
    variant, failures = verified_variant(kernel_key)
    if variant is None:
        return None, failures
    return first_sound(passes_after(variant, deterministic), _error_against_float64, kernel_key)


class Attention(torch.autograd.Function):
    """`apply(passes, query, key, value, keep, causal, scale)`, with a positive scale."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, *call: Any) -> torch.Tensor:
        query, key, value, keep, causal, scale = call
        require_valid(query, key, value, keep, causal)
        with device_of(query.device):
            saved = passes.forward(*call)
        ctx.save_for_backward(*saved)
        ctx.passes, ctx.options = passes, (causal, scale)
        return saved.output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with device_of(gradient.device), torch.no_grad():
            found = ctx.passes.backward(Saved(*ctx.saved_tensors), gradient, *ctx.options)
        return None, *found, None, None, None
