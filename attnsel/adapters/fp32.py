"""Attention in float32 whatever arrives, in memory that is linear in the length."""

from __future__ import annotations

from dataclasses import replace

from attnsel.adapters import chunks, efficient
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform


def _load(platform: Platform, call: Call) -> Kernel:
    if platform.accelerator == "cuda" and "float64" not in (call.dtypes or ()):
        return replace(efficient.KERNEL, float32=True)
    return Kernel(chunks.run, "torch, in chunks", zeroes_empty_rows=True, float32=True)


BACKEND = Backend("fp32", "Float32", lambda platform, call: Limits(), _load, aliases=("float32",))
