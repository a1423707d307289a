"""SageAttention 1 and 2. Both swallow unknown keywords, so none is passed on trust."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.adapters.transforms.sage_workarounds import on_default_stream
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Result, Run, forward_only
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability, package
from attnsel.core.spec import HALF, CallSpec

_PACKAGE = Requirement("sageattention", "sageattention", "sageattn")


class _SageKernel(NamedTuple):
    """One of version 2's."""

    suffix: str
    label: str
    extension: str | None
    oldest: tuple[int, int]
    newest: tuple[int, int] | None = None


_TRITON = _SageKernel("fp16_triton", "float16, in Triton", None, (7, 5), (9, 0))
_FP16 = _SageKernel("fp16_cuda", "float16, in CUDA", "_qattn_sm80", (8, 0))
_FP8 = _SageKernel("fp8_cuda", "FP8", "_qattn_sm89", (8, 9))
_FP8_SM90 = _SageKernel("fp8_cuda_sm90", "FP8, for Hopper", "_qattn_sm90", (9, 0), (9, 0))
# What `sageattn` runs on each GPU, upstream (0) and from these releases of the Windows fork.
_USUAL = {
    0: {(8, 0): _FP16, (8, 6): _TRITON, (8, 9): _FP8, (9, 0): _FP8_SM90}
    | {(12, 0): _FP8, (12, 1): _FP8},
    1: {(7, 5): _TRITON},
    4: {(8, 6): _FP16},
    5: {(8, 7): _FP16, (10, 0): _FP8},
}


def _is_version_1(platform: Platform) -> bool:
    found = package(platform, _PACKAGE.distribution)
    return found is not None and found.version.startswith(("0.", "1."))


def _fork_release(platform: Platform) -> int:
    """The N of the Windows fork's "2.2.0+cu128torch2.9.1.postN"."""
    found = package(platform, _PACKAGE.distribution)
    release = found and re.fullmatch(r"2\.2\.0\+cu.*\.post(\d+)", found.version)
    return int(release[1]) if release else 0


def _usual_kernel(platform: Platform) -> _SageKernel | None:
    tables = (each for since, each in _USUAL.items() if since <= _fork_release(platform))
    return {gpu: each for table in tables for gpu, each in table.items()}.get(capability(platform))


def _run(sageattn: Callable[..., torch.Tensor], spec: CallSpec, call: Call) -> Result:
    options = {"is_causal": spec.causal, "sm_scale": spec.softmax_scale}
    # Version 2 changes the current device, and never changes it back.
    with torch.cuda.device(call.query.get_device()):
        return Result(sageattn(*call.tensors, tensor_layout="HND", **options))


@functools.lru_cache(maxsize=64)
def _has_unmasked_tail(sageattn: Callable[..., torch.Tensor], device: torch.device) -> bool:
    """Values of one must give one. Some builds were mended without a change of version."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, 76, 64, generator=generator, device="cpu").half()
    expected = (query.float() @ key.float().mT / 8).softmax(-1) @ value.float()

    def bind(spec: CallSpec) -> Run:
        return functools.partial(_run, sageattn, spec)

    spec = CallSpec(query.shape)
    run = on_default_stream(bind, spec) if device.type == "cuda" else bind(spec)

    def attend(values: torch.Tensor) -> torch.Tensor:
        call = Call(query.to(device), key.to(device, copy=True), values.to(device))
        return run(call).out.float().cpu()

    share = attend(torch.ones_like(value))
    # A build without code for this GPU launches nothing, and reports no error.
    if not (attend(value) / share - expected).norm() < 0.2 * expected.norm():
        raise RuntimeError("a small call gave a wrong result.")
    return bool(share.mean() < 0.9)


def _limits(named: _SageKernel | None, platform: Platform, spec: CallSpec) -> Limits:
    release, version_1 = _fork_release(platform), _is_version_1(platform)
    is_absent = package(platform, _PACKAGE.distribution) is None
    takes_turing = bool(release or version_1)
    oldest = (7, 5) if takes_turing else (8, 0)
    return Limits(
        devices=("cuda", "rocm") if (version_1 or is_absent) and not named else ("cuda",),
        min_capability=max(oldest, named.oldest) if named else oldest,
        max_capability=named.newest if named else None,
        dtypes=("float16",) if takes_turing and capability(platform) == (7, 5) else HALF,
        max_head_dim=256
        if release >= 5 and (named or _usual_kernel(platform)) != _FP8_SM90
        else 128,
        dense_mask=False,
        dropout=False,
    )


def _other_reasons(
    named: _SageKernel | None, platform: Platform, spec: CallSpec
) -> Iterator[Reason]:
    yield from _PACKAGE.reasons(platform)
    if _is_version_1(platform):
        if named:
            reason = f"{_PACKAGE.source(platform)} has one kernel; version 2 lets you choose."
            yield "package", reason, "Use sage, or see `attnsel wheels sage`."
        return
    is_installed = package(platform, _PACKAGE.distribution) is not None
    if is_installed and capability(platform) >= (8, 0) and not (named or _usual_kernel(platform)):
        yield "device", f"this SageAttention 2 has no kernel for {platform.gpus[0]}.", "Use fast."


def _tags(kernel: _SageKernel | None, release: int) -> Iterator[str]:
    yield "sage"
    yield "sage in FP8" if kernel in (_FP8, _FP8_SM90) else "sage in float16"
    if kernel is None:
        yield "sage 1"
    elif release < 5:
        yield "sage on the default stream"
    if kernel is _FP16 and release < 6:
        yield "sage with unfilled tiles"


def _load(named: _SageKernel | None, platform: Platform, spec: CallSpec) -> Kernel:
    module, release = import_real(_PACKAGE.module), _fork_release(platform)
    usual = _usual_kernel(platform) or _TRITON
    kernel = (named or usual) if hasattr(module, "sageattn_qk_int8_pv_fp16_cuda") else None
    if kernel and kernel.extension:
        import_real(f"sageattention.{kernel.extension}")  # the package hides a failure
    # sageattn also knows the options that its usual kernel needs on this GPU.
    name = f"sageattn_qk_int8_pv_{named.suffix}" if named and named != usual else "sageattn"
    function, tags = getattr(module, name), list(_tags(kernel, release))
    if _has_unmasked_tail(function, spec.device):
        tags.append("sage with an unmasked tail")
    return Kernel(
        forward_only(functools.partial(_run, function)),
        _PACKAGE.source(platform),
        (64, 128, 256),
        tags=tuple(tags),
        uneven_causal=False,
    )


def _usual_error(platform: Platform) -> float:
    is_fp8 = not _is_version_1(platform) and _usual_kernel(platform) in (_FP8, _FP8_SM90)
    return 0.04 if is_fp8 else 0.012


def _backend(name: str, label: str, named: _SageKernel | None) -> Backend:
    return Backend(
        name,
        label,
        functools.partial(_limits, named),
        functools.partial(_load, named),
        exact=False,
        usual_error=_usual_error,
        requirements=(_PACKAGE,),
        other_reasons=functools.partial(_other_reasons, named),
        traceable=False,
        competes="never" if named else "on GPUs",
    )


BACKEND = _backend("sage", "SageAttention", None)
NAMED_KERNELS = tuple(
    _backend(f"sage_{each.suffix}", f"Sage 2 with P.V in {each.label}", each)
    for each in (_TRITON, _FP16, _FP8, _FP8_SM90)
)
