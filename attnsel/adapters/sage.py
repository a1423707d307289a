"""SageAttention 1 and 2. Both swallow unknown keywords, so none is passed on trust."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator

import torch

from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability, package
from attnsel.core.request import Request, Result, Run
from attnsel.core.spec import HALF, CallSpec
from attnsel.transforms.sage_workarounds import on_default_stream

_PACKAGE = Requirement("sageattention", "sageattention", "sageattn")
# The extension that version 2 needs on each GPU; sm86 runs a Triton kernel.
_EXTENSIONS = {
    (8, 0): "_qattn_sm80",
    (8, 6): None,
    (8, 9): "_qattn_sm89",
    (9, 0): "_qattn_sm90",
    (12, 0): "_qattn_sm89",
    (12, 1): "_qattn_sm89",
}


def _kernel_of(sageattn: Callable[..., torch.Tensor]) -> Run:
    def run(request: Request) -> Result:
        options = {"is_causal": request.is_causal, "sm_scale": request.softmax_scale}
        # Version 2 changes the current device, and never changes it back.
        with torch.cuda.device(request.query.get_device()):
            return Result(sageattn(*request.tensors, tensor_layout="HND", **options))

    return run


@functools.lru_cache(maxsize=64)
def _has_unmasked_tail(sageattn: Callable[..., torch.Tensor], device: torch.device) -> bool:
    """Values of one must give one. Some builds were mended without a change of version."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(2, 1, 1, 12, 64, generator=generator, device="cpu")
    query, key = drawn.to(device, torch.float16)
    run, request = _kernel_of(sageattn), Request(query, key, torch.ones_like(key))
    result = on_default_stream(run, request) if query.is_cuda else run(request)
    return bool(result.out.float().mean() < 0.9)


def _is_version_2(platform: Platform) -> bool:
    found = package(platform, _PACKAGE.distribution)
    return found is not None and not found.version.startswith(("0.", "1."))


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    return Limits(
        devices=("cuda",) if _is_version_2(platform) else ("cuda", "rocm"),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=128,
        dense_mask=False,
        dropout=False,
    )


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    yield from _PACKAGE.reasons(platform)
    gpu = capability(platform)
    if _is_version_2(platform) and gpu >= (8, 0) and gpu not in _EXTENSIONS:
        yield "device", f"SageAttention 2 has no kernel for {platform.gpus[0]}.", "Use int8."


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    module = importlib.import_module(_PACKAGE.module)
    version_2 = hasattr(module, "sageattn_qk_int8_pv_fp16_cuda")
    if version_2 and (extension := _EXTENSIONS.get(capability(platform))):
        importlib.import_module(f"sageattention.{extension}")  # the package hides this failure
    in_fp8 = version_2 and capability(platform) >= (8, 9)
    tags = [
        "sage",
        "sage 2" if version_2 else "sage 1",
        "sage in FP8" if in_fp8 else "sage in float16",
    ]
    if _has_unmasked_tail(module.sageattn, spec.device):
        tags.append("sage with an unmasked tail")
    run, source = _kernel_of(module.sageattn), _PACKAGE.source(platform)
    return Kernel(run, source, (64, 128), tags=tuple(tags), uneven_causal=False)


BACKEND = Backend(
    "sage",
    "SageAttention",
    _limits,
    _load,
    exact=False,
    aliases=("sageattn", "sage_attention", "sage_varlen"),
    requirements=(_PACKAGE,),
    other_reasons=_other_reasons,
    traceable=False,
)
