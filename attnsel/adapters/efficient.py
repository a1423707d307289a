"""SDPA's memory-efficient kernel."""

from __future__ import annotations

import torch

from attnsel.core import masks, torch_private
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability

MAX_HEAD_DIM = 65536


def run(inputs: Inputs) -> torch.Tensor:
    query, key, value, mask, dropout_p, is_causal, scale = inputs
    bias = None if mask is None else masks.aligned_bias(mask, query, key.shape[2])
    output: torch.Tensor = torch_private.efficient_attention(
        query, key, value, bias, inputs.needs_gradient, dropout_p, is_causal, scale=scale
    )[0]
    return output


def _dtypes(platform: Platform) -> tuple[str, ...]:
    if (0, 0) < capability(platform) < (8, 0):
        return ("float16", "float32")
    return ("float16", "bfloat16", "float32")


def limits(platform: Platform, call: Call) -> Limits:
    return Limits(
        devices=("cuda", "rocm"),
        min_capability=(5, 0),
        dtypes=_dtypes(platform),
        max_head_dim=256 if platform.accelerator == "rocm" else MAX_HEAD_DIM,
    )


KERNEL = Kernel(run, "torch", multiples_of_8(MAX_HEAD_DIM), grouped_kv=False)
BACKEND = Backend(
    "efficient",
    "PyTorch memory-efficient",
    limits,
    lambda platform, call: KERNEL,
    aliases=("_native_efficient", "sdpa_efficient", "efficient_attention", "mem_efficient"),
)
