"""attnsel's own kernels for training: an 8-bit forward, and a backward on its integers."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from attnsel.adapters import int8
from attnsel.core.backend import Kernel
from attnsel.core.call import Bind, Call, Gradients, Passes, Result, Run
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import CallSpec
from attnsel.kernels.scheme import ValueFormat
from attnsel.masks import convert

if TYPE_CHECKING:
    from attnsel.kernels.backward.variants import BackwardVariant


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    return replace(int8.BACKEND.limits(platform, spec), max_head_dim=128)


def _with_own_mask(bind: Bind, spec: CallSpec) -> Run:
    run = int8.bias_in_float32(bind, spec)
    return lambda call: run(call.with_mask(convert.snapshot(call.mask), call.kept))


def bind(variant: BackwardVariant, spec: CallSpec) -> Passes:
    from attnsel.kernels.program import Program, Recorder

    options: dict[str, Any] = {"causal": spec.causal, "scale": spec.softmax_scale}
    inputs = int8.stand_ins(spec)
    launcher = functools.partial(variant.after.forward, **int8.options_of(spec), lse=True)
    forward = Program(launcher, spec.device, *inputs)
    out, lse = forward.outputs
    tensors = (*inputs, out, lse, Recorder().empty_like(out))
    backward = Program(functools.partial(variant.backward, **options), spec.device, *tensors)

    def run_forward(call: Call) -> Result:
        return Result(*forward(*call.tensors, call.mask))  # type: ignore[arg-type]

    def run_backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        return backward(*call.tensors, call.mask, result.out, result.lse, gradient)

    return Passes(run_forward, run_backward)


def _load(formats: tuple[ValueFormat, ...], platform: Platform, spec: CallSpec) -> Kernel:
    """With the first of these forwards that a sound backward can follow."""
    from attnsel.kernels.verify import backward_variant

    if not spec.training:
        return int8.BACKEND.load(platform, spec)
    spec = spec._replace(return_lse=True)  # the backward needs it
    failures: tuple[str, ...] = ()
    for values in formats:
        variant, more = backward_variant(int8.kernel_key(spec, values), spec.deterministic)
        failures += more
        if variant is not None:
            break
    variant, source = int8.sound((variant, failures))
    forward = variant.after.name + " in FP8" * (values == "e4m3")
    kernel = int8.kernel(functools.partial(bind, variant), f"{forward}, {source}")
    return replace(kernel, mask_format=_with_own_mask)


def _hopper_limits(platform: Platform, spec: CallSpec) -> Limits:
    limits = _limits(platform, spec)
    return replace(limits, devices=("cuda",), min_capability=(9, 0), max_capability=(9, 0))


_ACCURATE = replace(
    int8.FULL_BACKEND,
    name="int8_train",
    label="attnsel INT8 with a backward",
    limits=_limits,
    load=functools.partial(_load, ("float16", "int8")),
    trains_lossily=True,
    returns_lse=False,
    traceable=False,
    slower_than=lambda platform: (),
)
_AFTER_FP8 = replace(
    _ACCURATE,
    variant=" after int8_fp8",
    limits=_hopper_limits,
    load=functools.partial(_load, ("e4m3",)),
    usual_error=int8.FP8_BACKEND.usual_error,
)
BACKEND = replace(_ACCURATE, alternatives=(_AFTER_FP8,))
