"""xformers' memory_efficient_attention."""

from __future__ import annotations

import torch

from attnsel.adapters import efficient
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Result, forward_only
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


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    ops = import_real(_PACKAGE.module)

    def run(spec: CallSpec, call: Call) -> Result:
        bias = ops.LowerTriangularMask() if spec.causal else efficient.whole_bias(call)
        output: torch.Tensor = ops.memory_efficient_attention(
            *call.sequence_major(), attn_bias=bias, p=spec.dropout, scale=spec.softmax_scale
        )
        return Result(output.transpose(1, 2))

    return Kernel(
        forward_only(run),
        _PACKAGE.source(platform),
        efficient.HEAD_DIMS,
        tags=("xformers",),
        mask_format=efficient.as_aligned_bias,
        grouped_kv=False,
        uneven_causal=False,  # its flash operator, the only one on newer GPUs, refuses that
    )


BACKEND = Backend("xformers", "xFormers", _limits, _load, requirements=(_PACKAGE,), traceable=False)
