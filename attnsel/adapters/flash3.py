"""FlashAttention 3, from the flash-attn-3 package."""

from __future__ import annotations

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.call import Call, Result, forward_only
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import HALF, CallSpec
from attnsel.core.tensors import tokens_of
from attnsel.masks.segments import Segments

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

    def options(spec: CallSpec) -> dict[str, object]:
        return {"softmax_scale": spec.softmax_scale, "deterministic": spec.deterministic}

    def run(spec: CallSpec, call: Call) -> Result:
        found = module.flash_attn_func(*call.sequence_major(), **options(spec), causal=spec.causal)
        return Result(_output(found).transpose(1, 2))

    def run_varlen(spec: CallSpec, call: Call) -> Result:
        assert isinstance(call.structure, Segments)
        tokens, lengths = map(tokens_of, call.tensors), call.structure.lengths()
        found = module.flash_attn_varlen_func(
            *tokens, **lengths, **options(spec), causal=spec.causal
        )
        return Result(_output(found)[None].transpose(1, 2))

    return Kernel(
        forward_only(run),
        requirement.source(platform),
        multiples_of_8(256),
        tags=(tag,),
        bind_varlen=forward_only(run_varlen),
        uneven_causal=False,
    )


BACKEND = Backend(
    "flash3",
    "FlashAttention 3",
    lambda platform, spec: _LIMITS,
    lambda platform, spec: load_from("flash3", _PACKAGE, platform, spec),
    requirements=(_PACKAGE,),
    traceable=False,
)
