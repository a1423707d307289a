"""SDPA's memory-efficient kernel."""

from __future__ import annotations

from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability
from attnsel.core.request import Request, Result
from attnsel.core.spec import CallSpec
from attnsel.masks import convert

HEAD_DIMS = multiples_of_8(65536)


def load(platform: Platform, spec: CallSpec) -> Kernel:
    op, keeps_lse = ops.kernel("efficient"), spec.training or spec.return_lse
    if platform.accelerator == "rocm":
        ops.require_rocm_kernel("efficient", spec)

    def run(request: Request) -> Result:
        query, bias = request.query, None
        if request.mask is not None:
            bias = convert.aligned_bias(request.mask.tensor, query, request.key.shape[2])
        found = op(
            query, request.key, request.value, bias, keeps_lse,
            request.dropout_p, request.is_causal, scale=request.scale,
        )  # fmt: skip
        return Result(found[0], found[1][..., : query.shape[2]] if request.return_lse else None)

    return Kernel(
        run,
        "torch",
        HEAD_DIMS,
        tags=("efficient",),
        grouped_kv=False,
        zeroes_empty_rows=platform.accelerator == "cuda",
        layout="sequence-major",
        calls_sdpa=False,
        second_derivatives="raises",
    )


def _dtypes(platform: Platform) -> tuple[str, ...]:
    if (0, 0) < capability(platform) < (8, 0):
        return ("float16", "float32")
    return ("float16", "bfloat16", "float32")


def limits(platform: Platform, spec: CallSpec) -> Limits:
    return Limits(
        devices=("cuda", "rocm"),
        min_capability=(5, 0),
        dtypes=_dtypes(platform),
        max_head_dim=512 if platform.accelerator == "rocm" else HEAD_DIMS[-1],
    )


BACKEND = Backend(
    "efficient",
    "PyTorch memory-efficient",
    limits,
    load,
    returns_lse=True,
    switch="efficient",
)
