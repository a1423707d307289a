"""attnsel's own kernels: INT8 Q.K, with P.V in float16, FP8 or INT8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from packaging.version import Version

from attnsel.core.advice.target import parse_version
from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.budget import UNLIMITED
from attnsel.core.call import Bind, Call, Passes, Result, Run
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability, package
from attnsel.core.progress import announce_wait
from attnsel.core.spec import HALF, CallSpec
from attnsel.kernels.scheme import USUAL_ERROR, ValueFormat
from attnsel.masks import convert

if TYPE_CHECKING:
    from attnsel.kernels.backward.variants import BackwardVariant
    from attnsel.kernels.forward.variants import Variant
    from attnsel.kernels.verify import KernelKey

_Variant = TypeVar("_Variant", "Variant", "BackwardVariant")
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


def _mask_dtype(spec: CallSpec) -> torch.dtype | None:
    if spec.mask is None:
        return None
    return torch.float32 if spec.has_key_bias else spec.mask.dtype


def kernel_key(spec: CallSpec, values: ValueFormat) -> KernelKey:
    from attnsel.kernels.verify import KernelKey

    announce_wait(spec.device.type)
    dtype, head_dim = getattr(torch, spec.cast_dtypes[0]), -(-spec.head_dim // 8) * 8
    forms = (spec.causal, _mask_dtype(spec), spec.return_lse)
    return KernelKey(spec.device, dtype, head_dim, values, *forms)


def sound(verdict: tuple[_Variant | None, tuple[str, ...]]) -> tuple[_Variant, str]:
    """The variant that passed its check, and its description for the report."""
    if verdict[0] is None:
        raise RuntimeError("; ".join(verdict[1]) or "this Triton has no such kernel for this GPU")
    return verdict[0], ", since ".join([verdict[0].name, *verdict[1]])


def stand_ins(spec: CallSpec) -> list[torch.Tensor | None]:
    """For recording: q, k, v and the mask."""
    from attnsel.kernels.program import stand_in

    mask = spec.mask and torch.empty(spec.mask.shape, dtype=spec.mask.dtype, device="meta")
    return [*map(stand_in, spec.shapes, spec.strides, spec.dtypes), mask]


def bias_in_float32(bind: Bind, spec: CallSpec) -> Run:
    """With a row for each sample. Other masks come as the kernels take them."""
    if spec.mask is None or not spec.has_key_bias:
        return bind(spec)
    shape = (spec.query_shape[0], 1, 1, spec.keys)
    run = bind(spec._replace(mask=spec.mask._replace(shape=shape, dtype=torch.float32)))

    def transformed(call: Call) -> Result:
        assert call.mask is not None
        bias = convert.additive(call.mask, torch.float32).expand(shape).contiguous()
        return run(call.with_mask(bias, call.kept))

    return transformed


def kernel(bind: Callable[[CallSpec], Passes], source: str) -> Kernel:
    return Kernel(
        bind,
        source,
        multiples_of_8(256),
        mask_format=bias_in_float32,
        zeroes_empty_rows=True,
        wide_bias=True,
        layout="query",
        calls_sdpa=False,
        recorded=True,
        balances=True,
    )


def options_of(spec: CallSpec) -> dict[str, Any]:
    max_error = spec.max_error or UNLIMITED
    return {"causal": spec.causal, "scale": spec.softmax_scale, "max_error": max_error}


def _bind(variant: Variant, spec: CallSpec) -> Passes:
    from attnsel.kernels.program import Program

    launcher = functools.partial(variant.forward, **options_of(spec), lse=spec.return_lse)
    program = Program(launcher, spec.device, *stand_ins(spec))
    return Passes(lambda call: Result(*program(call.query, call.key, call.value, call.mask)))  # type: ignore[arg-type]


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
        from attnsel.kernels.verify import forward_variant

        variant, source = sound(forward_variant(kernel_key(spec, values)))
        return replace(kernel(functools.partial(_bind, variant), source), in_graph=True)

    return Backend(
        name,
        label,
        limits,
        load,
        exact=False,
        usual_error=lambda platform: USUAL_ERROR[values],
        requirements=(_TRITON,),
        other_reasons=triton_reasons,
        key_mask=True,
        key_bias=True,
        takes_edges=True,
        returns_lse=True,
        slower_than=functools.partial(_slower_than, values),
    )


BACKEND = _backend("int8", "attnsel INT8", "float16")
FP8_BACKEND = _backend("int8_fp8", "attnsel INT8 + FP8", "e4m3")
FULL_BACKEND = _backend("int8_full", "attnsel full INT8", "int8")
