"""xformers' memory_efficient_attention."""

from __future__ import annotations

import importlib

import torch

from attnsel.adapters import efficient
from attnsel.core import masks
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability

_PACKAGE = Requirement("xformers", "xformers.ops", "memory_efficient_attention")


def _limits(platform: Platform, call: Call) -> Limits:
    if capability(platform) > (9, 0):  # only its flash operator runs there
        return Limits(devices=("cuda",), dtypes=HALF, max_head_dim=256, dense_mask=False)
    return efficient.limits(platform, call)


def _load(platform: Platform, call: Call) -> Kernel:
    ops = importlib.import_module(_PACKAGE.module)

    def run(inputs: Inputs) -> torch.Tensor:
        bias = ops.LowerTriangularMask() if inputs.is_causal else None
        if inputs.mask is not None:
            bias = masks.aligned_bias(inputs.mask, inputs.query, inputs.key.shape[2])
        output: torch.Tensor = ops.memory_efficient_attention(
            *inputs.sequence_major(), attn_bias=bias, p=inputs.dropout_p, scale=inputs.scale
        )
        return output.transpose(1, 2)

    # Its flash operator, the only one on newer cards, refuses top-left causal at uneven lengths.
    head_dims = efficient.KERNEL.head_dims
    return Kernel(run, _PACKAGE.source(platform), head_dims, grouped_kv=False, uneven_causal=False)


BACKEND = Backend("xformers", "xFormers", _limits, _load, requirements=(_PACKAGE,))
