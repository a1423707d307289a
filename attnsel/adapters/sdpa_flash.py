"""The copy of FlashAttention 2 inside torch; on a CPU, torch's CPU flash kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability
from attnsel.core.request import Request, Result, Varlen
from attnsel.core.spec import HALF, CallSpec
from attnsel.masks import convert

# Backward lacks a kernel for 200 to 224 on GeForce cards, so those are padded to 256.
HEAD_DIMS = (*multiples_of_8(192), 256)


def cpu_kernel() -> Kernel:
    """It takes masks and any dtype, which only `sdpa` makes use of."""
    op = ops.kernel("cpu_flash")

    def run(request: Request) -> Result:
        query, bias = request.query, request.attn_mask
        if bias is not None and bias.dtype != query.dtype:
            wide = torch.promote_types(query.dtype, torch.float32)
            bias = convert.additive(bias, query.dtype if bias.dtype == torch.bool else wide)
        out, lse = op(
            query, request.key, request.value, request.dropout_p, request.is_causal,
            attn_mask=bias, scale=request.scale,
        )  # fmt: skip
        return Result(out, lse.float() if request.return_lse else None)

    return Kernel(
        run,
        "torch",
        multiples_of_8(2**31),
        grouped_kv=False,
        zeroes_empty_rows=True,
        wide_bias=True,
        layout="query",
        calls_sdpa=False,
        second_derivatives="raises",
    )


def _run_varlen(call: Varlen) -> torch.Tensor:
    out: torch.Tensor = ops.kernel("flash_varlen")(
        call.query, call.key, call.value, *call.lengths().values(),
        call.dropout_p, False, False, scale=call.scale,
    )[0]  # fmt: skip
    return out


def load(platform: Platform, spec: CallSpec) -> Kernel:
    if not platform.gpus:
        return cpu_kernel()
    op, on_nvidia = ops.kernel("flash"), platform.accelerator == "cuda"
    if not on_nvidia:
        ops.require_rocm_kernel("flash", spec)

    def run(request: Request) -> Result:
        found = op(
            request.query, request.key, request.value,
            request.dropout_p, request.is_causal, scale=request.scale,
        )  # fmt: skip
        return Result(found[0], found[1] if request.return_lse else None)

    return Kernel(
        run,
        " ".join(filter(None, ["torch", ops.flash_implementation()])),
        HEAD_DIMS,
        tags=("flash",),
        run_varlen=_run_varlen if on_nvidia else None,
        grouped_kv=on_nvidia,
        uneven_causal=False,
        layout="query",
        calls_sdpa=False,
        second_derivatives="raises",
    )


def limits(platform: Platform, spec: CallSpec) -> Limits:
    """The same on a CPU as on a GPU, so that a CPU run predicts a GPU run."""
    little_shared_memory = capability(platform) in ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))
    return Limits(
        devices=("cuda", "rocm", "cpu"),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=192 if little_shared_memory and spec.training and spec.dropout else 256,
        dense_mask=False,
        dropout=platform.accelerator != "cpu",
    )


def is_built_in(platform: Platform) -> bool:
    return platform.torch_flash or not platform.gpus


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    if not is_built_in(platform):
        reason = f"torch {platform.torch} for {platform.os} was built without FlashAttention."
        yield "package", reason, "Use cudnn, or install flash-attn and use flash."


BACKEND = Backend(
    "sdpa_flash",
    "PyTorch FlashAttention",
    limits,
    load,
    other_reasons=_other_reasons,
    returns_lse=True,
    switch="flash",
)
