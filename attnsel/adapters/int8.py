"""attnsel's own kernels: INT8 Q.K, with P.V in float16 or FP8."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from packaging.version import Version

from attnsel.advice.target import parse_version
from attnsel.core import torch_private
from attnsel.core.backend import Backend, Kernel, Requirement, multiples_of_8
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Fault, Limits
from attnsel.core.platform import Platform, package

_TRITON = Requirement("triton", "triton", "jit")
_OLDEST_TRITON = "3.3"


def _other_faults(platform: Platform, call: Call) -> Iterator[Fault]:
    yield from _TRITON.faults(platform)
    found = package(platform, _TRITON.distribution)
    version = None if found is None else parse_version(found.version)
    if version is not None and version < Version(_OLDEST_TRITON):  # else its trial will tell
        reason = f"{_TRITON.source(platform)} is too old; the kernels need {_OLDEST_TRITON}."
        yield "package", reason, "Upgrade torch and Triton together."


def _backend(name: str, label: str, fp8: bool) -> Backend:
    def limits(platform: Platform, call: Call) -> Limits:
        return Limits(
            devices=("cuda", "cpu") if platform.triton_interpreter else ("cuda",),
            min_capability=(8, 9) if fp8 else (8, 0),
            dtypes=HALF,
            max_head_dim=256,
            dense_mask=False,
            dropout=False,
        )

    def load(platform: Platform, call: Call) -> Kernel:
        from attnsel.kernels.op import attend, int8_attention
        from attnsel.kernels.variants import Kind, proven_variant

        def run(inputs: Inputs) -> torch.Tensor:
            query, key, value, mask, _, is_causal, scale = inputs
            keep = None if mask is None else mask.flatten(1)
            # The op costs host time, and only a tracer or a dispatch mode needs it.
            op = int8_attention if torch_private.is_watched(query) else attend
            output: torch.Tensor = op(query, key, value, keep, is_causal, scale, fp8)
            return output

        assert call.dtypes is not None and call.head_dim is not None
        device_type, index = call.device
        kind = Kind(
            torch.device(device_type) if index is None else torch.device(device_type, index),
            getattr(torch, call.dtypes[0]),
            -(-call.head_dim // 8) * 8,
            fp8,
            call.causal,
            call.mask == "padding",
        )
        variant, failures = proven_variant(kind)
        if variant is None:
            raise RuntimeError("; ".join(failures))
        source = ", since ".join([variant.name, *failures])
        return Kernel(run, source, multiples_of_8(256), key_padding=True, zeroes_empty_rows=True)

    return Backend(
        name, label, limits, load, exact=False, requirements=(_TRITON,), other_faults=_other_faults
    )


BACKEND = _backend("int8", "attnsel INT8", fp8=False)
FP8_BACKEND = _backend("int8_fp8", "attnsel INT8 + FP8", fp8=True)
