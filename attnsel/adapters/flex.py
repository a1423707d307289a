"""torch's FlexAttention as a backend."""

from __future__ import annotations

from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import forward_only
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import HALF, CallSpec

_LIMITS = Limits(
    devices=("cuda", "rocm"),
    min_capability=(8, 0),
    dtypes=(*HALF, "float32"),
    max_head_dim=256,
    mask_gradient=False,
    dropout=False,
)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    from attnsel.adapters.flex_kernel import run  # it imports torch's compiler, which is slow

    head_dims = (16, 32, 64, 128, 256)
    return Kernel(
        forward_only(run), "torch", head_dims, tags=("flex",), grouped_kv=False, wide_bias=True
    )


BACKEND = Backend(
    "flex",
    "PyTorch FlexAttention",
    lambda platform, spec: _LIMITS,
    _load,
    requirements=(Requirement("triton", "triton", "jit"),),
    traceable=False,
    takes_edges=True,
    competes="on long calls with blocks",  # compiling it takes longer than timing all the others
)
