"""SDPA's memory-efficient kernel."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import Call, Gradients, Passes, Result, Run, on_each_call
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability
from attnsel.core.spec import CallSpec, dense_strides
from attnsel.core.tensors import aligned, with_strides
from attnsel.masks import convert

HEAD_DIMS = multiples_of_8(65536)
_LSE_ROWS = 32  # the kernel fills its log-sum-exp with infinity to a multiple of this


@on_each_call
def as_aligned_bias(run: Run, call: Call) -> Result:
    assert call.mask is not None
    bias = convert.aligned_bias(call.mask, call.query, call.key.shape[2])
    return run(call.with_mask(bias, call.kept))


def whole_bias(call: Call) -> torch.Tensor | None:
    return None if call.mask is None else call.mask.expand(*call.query.shape[:3], -1)


def _bind(has_backward: bool, spec: CallSpec) -> Passes:
    op, backward_op = ops.kernel("efficient"), ops.backward_of("efficient")
    dropout, causal, scale, gives_lse = spec.dropout, spec.causal, spec.scale, spec.gives_lse
    computes_lse = spec.training or spec.return_lse

    def forward(call: Call) -> Result:
        out, *state = op(
            *call.tensors, whole_bias(call), computes_lse, dropout, causal, scale=scale
        )
        return Result(out, state[0][..., : out.shape[2]] if gives_lse else None, state)

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        out, state = result.out, result.state
        if not state:
            out = with_strides(out, dense_strides(out.shape, (0, 2, 1, 3)))
            lse = F.pad(result.packed_lse(), (0, -out.shape[2] % _LSE_ROWS), value=torch.inf)
            state = (lse, *ops.no_seed(torch.device("cpu")))
        tensors = (aligned(gradient), *call.tensors, whole_bias(call), out, *state)
        wanted = (True, True, True, False)
        return backward_op(*tensors, dropout, wanted, causal, scale=scale)[:3]  # type: ignore[no-any-return]

    return Passes(forward, backward if has_backward else None)


def load(platform: Platform, spec: CallSpec) -> Kernel:
    ops.kernel("efficient")  # so that a missing op is a rejection
    if platform.accelerator == "rocm":
        ops.require_rocm_kernel("efficient", spec)
    return Kernel(
        functools.partial(_bind, platform.accelerator == "cuda"),
        "torch",
        HEAD_DIMS,
        tags=("efficient",),
        mask_format=as_aligned_bias,
        grouped_kv=False,
        zeroes_empty_rows=platform.accelerator == "cuda",
        layout="sequence-major",
        calls_sdpa=False,
        in_graph=True,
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
