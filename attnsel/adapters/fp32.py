"""Attention in float32 whatever arrives, in memory that is linear in the length."""

from __future__ import annotations

from dataclasses import replace

from attnsel.adapters import efficient, sdpa_math
from attnsel.core.backend import Backend, Kernel
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import HIGHER_ORDER, CallSpec


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    is_fused = platform.accelerator == "cuda" and "float64" not in spec.cast_dtypes
    if is_fused and spec.opaque != HIGHER_ORDER:
        return replace(efficient.load(platform, spec), float32=True)
    return replace(sdpa_math.in_chunks(sdpa_math.kernel()), float32=True)


BACKEND = Backend(
    "fp32",
    "Float32",
    lambda platform, spec: Limits(),
    _load,
    returns_lse=True,
    composite=True,
    competes="never",
)
