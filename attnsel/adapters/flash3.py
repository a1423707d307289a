"""FlashAttention 3, from the flash-attn-3 package."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.adapters import flash_package
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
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


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    module, source = import_real(_PACKAGE.module), _PACKAGE.source(platform)
    op: Any = getattr(module, "_flash_attn_backward", None)
    if not hasattr(op, "register_fake"):  # until it became a torch op, its arguments often changed
        return flash_package.kernel(module, source, ("flash3",))

    def backward(*tensors: torch.Tensor, causal: bool, **options: object) -> None:
        *inputs, dq, dk, dv = tensors
        op(*inputs, dq=dq, dk=dk, dv=dv, is_causal=causal, **options)

    return flash_package.kernel(module, source, ("flash3",), backward, backward)


BACKEND = Backend(
    "flash3",
    "FlashAttention 3",
    lambda platform, spec: _LIMITS,
    _load,
    requirements=(_PACKAGE,),
    traceable=False,
)
