"""FlashAttention 3, from the flash-attn-3 package."""

from __future__ import annotations

import importlib

import torch

from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs, Packed
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform

_PACKAGE = Requirement("flash-attn-3", "flash_attn_interface", "flash_attn_func")
_LIMITS = Limits(
    devices=("cuda",),
    min_capability=(8, 0),
    max_capability=(9, 0),
    dtypes=HALF,
    max_head_dim=256,
    dense_mask=False,
    dropout=False,
)


def _output(result: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def load_from(requirement: Requirement, platform: Platform, call: Call) -> Kernel:
    """Versions 3 and 4 take the same keywords, although in different positions."""
    module = importlib.import_module(requirement.module)

    def run(inputs: Inputs) -> torch.Tensor:
        result = module.flash_attn_func(
            *inputs.sequence_major(),
            softmax_scale=inputs.scale,
            causal=inputs.is_causal,
            deterministic=call.deterministic,
        )
        return _output(result).transpose(1, 2)

    def run_packed(packed: Packed) -> torch.Tensor:
        options = {"softmax_scale": packed.scale, "deterministic": call.deterministic}
        return _output(module.flash_attn_varlen_func(*packed[:3], **packed.lengths(), **options))

    source = requirement.source(platform)
    return Kernel(run, source, multiples_of_8(256), uneven_causal=False, run_packed=run_packed)


BACKEND = Backend(
    "flash3",
    "FlashAttention 3",
    lambda platform, call: _LIMITS,
    lambda platform, call: load_from(_PACKAGE, platform, call),
    aliases=("fa3", "flash_attn_3", "flash_attention_3", "_flash_varlen_3"),
    requirements=(_PACKAGE,),
)
