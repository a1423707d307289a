"""FlashAttention 3, from the flash-attn-3 package."""

from __future__ import annotations

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.request import Request, Result, Varlen
from attnsel.core.spec import HALF, CallSpec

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


def load_from(tag: str, requirement: Requirement, platform: Platform, spec: CallSpec) -> Kernel:
    """Versions 3 and 4 take the same keywords, although in different positions."""
    module = import_real(requirement.module)

    def run(request: Request) -> Result:
        result = module.flash_attn_func(
            *request.sequence_major(),
            softmax_scale=request.softmax_scale,
            causal=request.is_causal,
            deterministic=spec.deterministic,
        )
        return Result(_output(result).transpose(1, 2))

    def run_varlen(call: Varlen) -> torch.Tensor:
        options = {"softmax_scale": call.scale, "deterministic": spec.deterministic}
        return _output(
            module.flash_attn_varlen_func(
                call.query, call.key, call.value, **call.lengths(), **options
            )
        )

    source = requirement.source(platform)
    return Kernel(
        run, source, multiples_of_8(256), tags=(tag,), run_varlen=run_varlen, uneven_causal=False
    )


BACKEND = Backend(
    "flash3",
    "FlashAttention 3",
    lambda platform, spec: _LIMITS,
    lambda platform, spec: load_from("flash3", _PACKAGE, platform, spec),
    requirements=(_PACKAGE,),
    traceable=False,
)
