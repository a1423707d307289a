"""FlashAttention 2: the flash-attn package, else the copy inside torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnsel.adapters import sdpa_flash
from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Result, forward_only
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform, package
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import tokens_of
from attnsel.masks.segments import Segments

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

    def options(spec: CallSpec) -> dict[str, object]:
        scale, deterministic = spec.softmax_scale, spec.deterministic
        return {"dropout_p": spec.dropout, "softmax_scale": scale, "deterministic": deterministic}

    def run(spec: CallSpec, call: Call) -> Result:
        found = module.flash_attn_func(
            *call.sequence_major(),
            **options(spec),
            causal=spec.causal,
            return_attn_probs=spec.return_lse,
        )
        if spec.return_lse:
            return Result(found[0].transpose(1, 2), found[1].detach())
        return Result(found.transpose(1, 2))

    def run_varlen(spec: CallSpec, call: Call) -> Result:
        assert isinstance(call.structure, Segments)
        tokens, lengths = map(tokens_of, call.tensors), call.structure.lengths()
        out = module.flash_attn_varlen_func(*tokens, **lengths, **options(spec), causal=spec.causal)
        return Result(out[None].transpose(1, 2))

    return Kernel(
        forward_only(run),
        f"flash-attn {found.version}",
        sdpa_flash.HEAD_DIMS,
        tags=("flash", "flash-attn"),
        bind_varlen=forward_only(run_varlen),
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
