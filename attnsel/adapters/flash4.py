"""FlashAttention 4, from the flash-attn-4 package."""

from __future__ import annotations

from attnsel.adapters import flash_package
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability
from attnsel.core.spec import HALF, CallSpec

_PACKAGE = Requirement(
    "flash-attn-4",
    "flash_attn.cute",
    "flash_attn_func",
    "Run `pip install --pre flash-attn-4`, or use cudnn.",
    shares_module=True,
)


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    major = capability(platform)[0]
    return Limits(
        devices=("cuda",),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=256 if major in (0, 9) else 128,
        dense_mask=False,
        dropout=False,
        # The package would find this out only at .backward().
        backward=major != 8 and not (major == 12 and spec.deterministic),
    )


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    module = import_real(_PACKAGE.module)
    return flash_package.kernel(module, _PACKAGE.source(platform), ("flash4",))


BACKEND = Backend(
    "flash4",
    "FlashAttention 4",
    _limits,
    _load,
    requirements=(_PACKAGE,),
    traceable=False,
)
