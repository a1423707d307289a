"""FlashAttention 2: the flash-attn package, else the copy inside torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from attnsel.adapters import sdpa_flash
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform, package
from attnsel.core.request import Request, Result, Varlen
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
    module = import_real(_PACKAGE.module)

    def run(request: Request) -> Result:
        found = module.flash_attn_func(
            *request.sequence_major(),
            dropout_p=request.dropout_p,
            softmax_scale=request.softmax_scale,
            causal=request.is_causal,
            deterministic=spec.deterministic,
            return_attn_probs=request.return_lse,
        )
        if request.return_lse:
            return Result(found[0].transpose(1, 2), found[1].detach())
        return Result(found.transpose(1, 2))

    def run_varlen(call: Varlen) -> torch.Tensor:
        output: torch.Tensor = module.flash_attn_varlen_func(
            call.query,
            call.key,
            call.value,
            **call.lengths(),
            dropout_p=call.dropout_p,
            softmax_scale=call.scale,
            deterministic=spec.deterministic,
        )
        return output

    source = f"flash-attn {found.version}"
    return Kernel(
        run,
        source,
        sdpa_flash.HEAD_DIMS,
        tags=("flash",),
        run_varlen=run_varlen,
        uneven_causal=False,
    )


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
