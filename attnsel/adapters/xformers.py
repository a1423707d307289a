"""xformers' memory_efficient_attention."""

from __future__ import annotations

import functools
from types import ModuleType

import torch

from attnsel.adapters import efficient
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Gradients, Passes, Result
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability
from attnsel.core.spec import HALF, CallSpec

_PACKAGE = Requirement("xformers", "xformers.ops", "memory_efficient_attention")


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    if capability(platform) > (9, 0):  # only its flash operator runs there
        return Limits(devices=("cuda",), dtypes=HALF, max_head_dim=256, dense_mask=False)
    if platform.accelerator == "rocm":  # its kernel there is not torch's
        return Limits(devices=("rocm",), dtypes=HALF, max_head_dim=256)
    return efficient.limits(platform, spec)


def _bind(ops: ModuleType, spec: CallSpec) -> Passes:
    def options(call: Call) -> dict[str, object]:
        bias = ops.LowerTriangularMask() if spec.causal else efficient.whole_bias(call)
        return {"attn_bias": bias, "p": spec.dropout, "scale": spec.softmax_scale}

    def whole(call: Call) -> Result:
        out = ops.memory_efficient_attention(*call.sequence_major(), **options(call))
        return Result(out.transpose(1, 2))

    def forward(call: Call) -> Result:
        tensors = call.sequence_major()
        out, lse = ops.memory_efficient_attention_forward_requires_grad(*tensors, **options(call))
        return Result(out.transpose(1, 2), state=(lse,))  # in a form that depends on the kernel

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        outputs = (gradient.transpose(1, 2), result.out.transpose(1, 2), *result.state)
        tensors = (*outputs, *call.sequence_major())
        found = ops.memory_efficient_attention_backward(*tensors, **options(call))
        return [x.transpose(1, 2) for x in found]

    # The separate passes take no dropout, and autograd cannot follow them.
    has_backward = spec.training and not (spec.dropout or spec.mask_gradient or spec.opaque)
    return Passes(forward, backward) if has_backward else Passes(whole)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    return Kernel(
        functools.partial(_bind, import_real(_PACKAGE.module)),
        _PACKAGE.source(platform),
        efficient.HEAD_DIMS,
        tags=("xformers",),
        mask_format=efficient.as_aligned_bias,
        grouped_kv=False,
        uneven_causal=False,  # its flash operator, the only one on newer GPUs, refuses that
    )


BACKEND = Backend("xformers", "xFormers", _limits, _load, requirements=(_PACKAGE,), traceable=False)
