"""FlashAttention 2: the flash-attn package, else the copy inside torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

from attnsel.adapters import flash_package, sdpa_flash
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform, package
from attnsel.core.spec import CallSpec

_PACKAGE = Requirement("flash-attn", "flash_attn", "flash_attn_func")
_BACKWARDS = ("_wrapped_flash_attn_backward", "_wrapped_flash_attn_varlen_backward")  # since 2.7
_UNUSED = {"dropout_p": 0.0, "softcap": 0.0, "window_size_left": -1, "window_size_right": -1}


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    if not sdpa_flash.is_built_in(platform):
        for subject, reason, fix in _PACKAGE.reasons(platform):
            yield subject, f"this torch was built without FlashAttention, and {reason}", fix


def _backwards(module: ModuleType) -> list[flash_package.Backward]:
    interface = getattr(module, "flash_attn_interface", None)
    found = [getattr(interface, name) for name in _BACKWARDS if hasattr(interface, name)]
    return [functools.partial(each, **_UNUSED, alibi_slopes=None) for each in found]


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    found = package(platform, _PACKAGE.distribution)
    # Tracers and transforms can follow torch's copy, and not the package.
    if found is None or not platform.gpus or (spec.opaque and platform.torch_flash):
        return sdpa_flash.load(platform, spec)
    if found.error is not None:
        source = f"torch, since flash-attn {found.version} does not load: {found.error}"
        return replace(sdpa_flash.load(platform, spec), source=source)
    module, source = import_real(_PACKAGE.module), f"flash-attn {found.version}"
    backwards = _backwards(module) if platform.accelerator == "cuda" else []
    return flash_package.kernel(module, source, ("flash", "flash-attn"), *backwards)


BACKEND = Backend(
    "flash",
    "FlashAttention 2",
    sdpa_flash.limits,
    _load,
    requirements=(_PACKAGE,),
    other_reasons=_other_reasons,
    returns_lse=True,
    switch="flash",
)
