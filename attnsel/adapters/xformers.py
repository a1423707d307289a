"""xformers' memory_efficient_attention."""

from __future__ import annotations

import torch

from attnsel.adapters import efficient
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability
from attnsel.core.request import Request, Result
from attnsel.core.spec import HALF, CallSpec
from attnsel.masks import convert

_PACKAGE = Requirement("xformers", "xformers.ops", "memory_efficient_attention")


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    if capability(platform) > (9, 0):  # only its flash operator runs there
        return Limits(devices=("cuda",), dtypes=HALF, max_head_dim=256, dense_mask=False)
    if platform.accelerator == "rocm":  # its kernel there is not torch's
        return Limits(devices=("rocm",), dtypes=HALF, max_head_dim=256)
    return efficient.limits(platform, spec)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    ops = import_real(_PACKAGE.module)

    def run(request: Request) -> Result:
        bias = ops.LowerTriangularMask() if request.is_causal else None
        if request.mask is not None:
            bias = convert.aligned_bias(request.mask.tensor, request.query, request.key.shape[2])
        output: torch.Tensor = ops.memory_efficient_attention(
            *request.sequence_major(),
            attn_bias=bias,
            p=request.dropout_p,
            scale=request.softmax_scale,
        )
        return Result(output.transpose(1, 2))

    # Its flash operator, the only one on newer GPUs, refuses top-left causal at uneven lengths.
    source = _PACKAGE.source(platform)
    return Kernel(
        run, source, efficient.HEAD_DIMS, tags=("xformers",), grouped_kv=False, uneven_causal=False
    )


BACKEND = Backend("xformers", "xFormers", _limits, _load, requirements=(_PACKAGE,), traceable=False)
