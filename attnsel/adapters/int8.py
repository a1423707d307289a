"""attnsel's own kernels: INT8 Q.K, with P.V in float16, FP8 or INT8."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from packaging.version import Version

from attnsel.compat import state
from attnsel.core.advice.target import parse_version
from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability, package
from attnsel.core.progress import announce_wait
from attnsel.core.request import Request, Result
from attnsel.core.spec import HALF, CallSpec
from attnsel.kernels.scheme import ValueFormat

if TYPE_CHECKING:
    from attnsel.kernels.forward.variants import KernelKey

_TRITON = Requirement("triton", "triton", "jit")
_OLDEST_TRITON = "3.3"


def triton_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    yield from _TRITON.reasons(platform)
    found = package(platform, _TRITON.distribution)
    version = None if found is None else parse_version(found.version)
    if version is not None and version < Version(_OLDEST_TRITON):
        reason = f"{_TRITON.source(platform)} is too old; the kernels need {_OLDEST_TRITON}."
        yield "package", reason, "Upgrade torch and Triton together."


def fastest_first(platform: Platform) -> tuple[Backend, ...]:
    """Only data-centre cards have FP8 that beats INT8, and some Tritons emit none for RTX 50."""
    if capability(platform)[0] in (9, 10):
        return FP8_BACKEND, BACKEND
    return FULL_BACKEND, FP8_BACKEND, BACKEND


def _slower_than(values: ValueFormat, platform: Platform) -> tuple[Backend, ...]:
    if values == "float16":
        return FP8_BACKEND, FULL_BACKEND
    return (
        (FP8_BACKEND,) if values == "int8" and FULL_BACKEND not in fastest_first(platform) else ()
    )


def kept_keys(request: Request) -> torch.Tensor | None:
    """The key mask as the kernels take it: bool [B or 1, Sk]."""
    return None if request.mask is None else request.mask.tensor.flatten(1)


def kernel_key(spec: CallSpec, values: ValueFormat) -> KernelKey:
    from attnsel.kernels.forward.variants import KernelKey

    dtype, head_dim = getattr(torch, spec.cast_dtypes[0]), -(-spec.head_dim // 8) * 8
    forms = (spec.causal, spec.mask is not None, spec.return_lse)
    return KernelKey(spec.device, dtype, head_dim, values, *forms)


def _backend(name: str, label: str, values: ValueFormat) -> Backend:
    def limits(platform: Platform, spec: CallSpec) -> Limits:
        return Limits(
            devices=("cuda", "cpu") if platform.triton_interpreter else ("cuda",),
            min_capability=(8, 9) if values == "e4m3" else (8, 0),
            dtypes=HALF,
            max_head_dim=256,
            dense_mask=False,
            dropout=False,
        )

    def load(platform: Platform, spec: CallSpec) -> Kernel:
        announce_wait(spec.device.type)
        from attnsel.kernels.forward.variants import verified_variant
        from attnsel.kernels.op import attend, int8_attention

        def run(request: Request) -> Result:
            keep = kept_keys(request)
            arguments = (*request.tensors, keep, request.is_causal, request.softmax_scale, values)
            if request.return_lse:
                lse = request.query.new_empty(request.query.shape[:3], dtype=torch.float32)
                return Result(attend(*arguments, lse), lse)
            # The op costs host time, and only a tracer or a dispatch mode needs it.
            op = int8_attention if spec.opaque or state.dispatch_modes() else attend
            return Result(op(*arguments))

        variant, failures = verified_variant(kernel_key(spec, values))
        if variant is None:
            raise RuntimeError("; ".join(failures))
        source = ", since ".join([variant.name, *failures])
        return Kernel(run, source, multiples_of_8(256), zeroes_empty_rows=True, calls_sdpa=False)

    return Backend(
        name,
        label,
        limits,
        load,
        exact=False,
        requirements=(_TRITON,),
        other_reasons=triton_reasons,
        key_mask=True,
        returns_lse=True,
        slower_than=functools.partial(_slower_than, values),
    )


BACKEND = _backend("int8", "attnsel INT8", "float16")
FP8_BACKEND = _backend("int8_fp8", "attnsel INT8 + FP8", "e4m3")
FULL_BACKEND = _backend("int8_full", "attnsel full INT8", "int8")
