"""SageAttention 3, which computes in FP4 on RTX 50 cards."""

from __future__ import annotations

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Result, forward_only
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import HALF, CallSpec

_PACKAGE = Requirement("sageattn3", "sageattn3", "sageattn3_blackwell")
_LIMITS = Limits(
    devices=("cuda",),
    min_capability=(12, 0),
    max_capability=(12, 1),
    dtypes=HALF,
    max_head_dim=128,
    dense_mask=False,
    dropout=False,
)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    sageattn3 = import_real(_PACKAGE.module).sageattn3_blackwell

    def run(spec: CallSpec, call: Call) -> Result:
        query, key, value = call.tensors
        # It swallows any scale that it is given, and uses that of its head dim.
        factor = spec.softmax_scale * query.shape[3] ** 0.5
        query = query if abs(factor - 1) < 1e-6 else query * factor
        with torch.cuda.device(query.get_device()):
            return Result(sageattn3(query, key, value, is_causal=spec.causal))

    source = _PACKAGE.source(platform)
    return Kernel(
        forward_only(run), source, (64, 128), tags=("sage3",), grouped_kv=False, uneven_causal=False
    )


BACKEND = Backend(
    "sage3",
    "SageAttention 3",
    lambda platform, spec: _LIMITS,
    _load,
    exact=False,
    max_error=lambda spec: spec.max_error or 0.3,
    requirements=(_PACKAGE,),
    traceable=False,
    competes="never",  # its error is several times that of the 8-bit kernels
)
