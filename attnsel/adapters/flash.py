"""FlashAttention 2: the flash-attn package, else the copy inside torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnsel.adapters import flash_package, sdpa_flash
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform, package
from attnsel.core.spec import CallSpec

_PACKAGE = Requirement("flash-attn", "flash_attn", "flash_attn_func")


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    if not sdpa_flash.is_built_in(platform):
        for subject, reason, fix in _PACKAGE.reasons(platform):
            yield subject, f"this torch was built without FlashAttention, and {reason}", fix


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    found = package(platform, _PACKAGE.distribution)
    # Tracers and transforms can follow torch's copy, and not the package.
    if found is None or not platform.gpus or (spec.opaque and platform.torch_flash):
        return sdpa_flash.load(platform, spec)
    if found.error is not None:
        source = f"torch, since flash-attn {found.version} does not load: {found.error}"
        return replace(sdpa_flash.load(platform, spec), source=source)
    on_nvidia = platform.accelerator == "cuda"
    return flash_package.kernel(import_real(_PACKAGE.module), found.version, on_nvidia)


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
