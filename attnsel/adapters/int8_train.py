"""attnsel's own kernels for training: the forward of `int8`, and a backward in INT8."""

from __future__ import annotations

from dataclasses import replace

from attnsel.adapters import int8
from attnsel.core.backend import Kernel
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.request import Request, Result
from attnsel.core.spec import CallSpec


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    return replace(int8.BACKEND.limits(platform, spec), max_head_dim=128)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    if not spec.training:
        return int8.BACKEND.load(platform, spec)
    spec = spec._replace(return_lse=True)  # the backward needs it
    forward = int8.BACKEND.load(platform, spec)
    from attnsel.kernels.backward import training

    passes, failures = training.verified_passes(
        int8.kernel_key(spec, "float16"), spec.deterministic
    )
    if passes is None:
        raise RuntimeError("; ".join(failures))

    def run(request: Request) -> Result:
        call = (*request.tensors, int8.kept_keys(request), request.is_causal, request.softmax_scale)
        return Result(training.Attention.apply(passes, *call))  # type: ignore[no-untyped-call]

    source = ", since ".join([f"{forward.source}, {passes.name}", *failures])
    return replace(forward, run=run, source=source)


BACKEND = replace(
    int8.BACKEND,
    name="int8_train",
    label="attnsel INT8 with a backward",
    limits=_limits,
    load=_load,
    trains_lossily=True,
    returns_lse=False,
    traceable=False,
    slower_than=lambda platform: (),
)
