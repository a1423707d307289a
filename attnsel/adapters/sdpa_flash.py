"""The copy of FlashAttention 2 inside torch; on a CPU, torch's CPU flash kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import Call, Gradients, Passes, Result, Run, on_each_call
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability
from attnsel.core.spec import HALF, CallSpec
from attnsel.core.tensors import aligned, tokens_of
from attnsel.masks import convert
from attnsel.masks.segments import Segments

# Backward lacks a kernel for 200 to 224 on GeForce cards, so those are padded to 256.
HEAD_DIMS = (*multiples_of_8(192), 256)


@on_each_call
def _as_cpu_bias(run: Run, call: Call) -> Result:
    mask, dtype = call.mask, call.query.dtype
    assert mask is not None
    if mask.dtype not in (dtype, torch.bool):
        dtype = torch.promote_types(dtype, torch.float32)
    return run(call.with_mask(convert.additive(mask, dtype), call.kept))


def _bind_on_cpu(spec: CallSpec) -> Passes:
    op, backward_op = ops.kernel("cpu_flash"), ops.backward_of("cpu_flash")
    dropout, causal, scale, gives_lse = spec.dropout, spec.causal, spec.scale, spec.gives_lse

    def forward(call: Call) -> Result:
        out, lse = op(
            call.query, call.key, call.value, dropout, causal, attn_mask=call.mask, scale=scale
        )
        # Float32 is too coarse to keep for a backward in float64.
        is_given = spec.return_lse or (gives_lse and lse.dtype == torch.float32)
        return Result(out, lse.float() if is_given else None, (lse,))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        (lse,) = result.state or (result.packed_lse(),)
        tensors = (gradient, *call.tensors, result.out, lse)
        return backward_op(*tensors, dropout, causal, attn_mask=call.mask, scale=scale)  # type: ignore[no-any-return]

    return Passes(forward, backward)


def cpu_kernel() -> Kernel:
    """It takes masks and any dtype, which only `sdpa` makes use of."""
    ops.kernel("cpu_flash")  # so that a missing op is a rejection
    return Kernel(
        _bind_on_cpu,
        "torch",
        multiples_of_8(2**31),
        mask_format=_as_cpu_bias,
        grouped_kv=False,
        zeroes_empty_rows=True,
        wide_bias=True,
        layout="query",
        calls_sdpa=False,
        in_graph=True,
        second_derivatives="raises",
    )


def _bind(has_backward: bool, spec: CallSpec) -> Passes:
    op, backward_op = ops.kernel("flash", spec.in_graph), ops.backward_of("flash")
    dropout, causal, scale, gives_lse = spec.dropout, spec.causal, spec.scale, spec.gives_lse

    def forward(call: Call) -> Result:
        out, lse, _, _, _, _, seed, offset, _ = op(
            call.query, call.key, call.value, dropout, causal, scale=scale
        )
        return Result(out, lse if gives_lse else None, (lse, seed, offset))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        lse, *seed = result.state or (result.packed_lse(), *ops.no_seed(gradient.device))
        tensors = (aligned(gradient), *call.tensors, aligned(result.out), lse)
        sizes = (None, None, call.query.shape[2], call.key.shape[2])
        return backward_op(*tensors, *sizes, dropout, causal, *seed, scale=scale)  # type: ignore[no-any-return]

    return Passes(forward, backward if has_backward else None)


def _bind_varlen(spec: CallSpec) -> Passes:
    op, backward_op = ops.kernel("flash_varlen"), ops.backward_of("flash_varlen")

    def options(call: Call) -> tuple[object, ...]:
        assert isinstance(call.structure, Segments)
        return *call.structure.lengths().values(), spec.dropout, spec.causal

    def forward(call: Call) -> Result:
        tokens = map(tokens_of, call.tensors)
        out, lse, seed, offset, _ = op(*tokens, *options(call), False, scale=spec.softmax_scale)
        given = lse[None] if spec.gives_lse and lse.dim() == 2 else None  # [H, tokens]
        return Result(out[None].transpose(1, 2), given, (lse, seed, offset))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        lse, *seed = result.state or (result.packed_lse()[0], *ops.no_seed(gradient.device))
        tokens = map(tokens_of, (aligned(gradient), *call.tensors, aligned(result.out)))
        found = backward_op(*tokens, lse, *options(call), *seed, scale=spec.softmax_scale)
        return [x[None].transpose(1, 2) for x in found]

    return Passes(forward, backward)


def load(platform: Platform, spec: CallSpec) -> Kernel:
    if not platform.gpus:
        return cpu_kernel()
    ops.kernel("flash")  # so that a missing op is a rejection
    on_nvidia = platform.accelerator == "cuda"
    if not on_nvidia:
        ops.require_rocm_kernel("flash", spec)
    return Kernel(
        functools.partial(_bind, on_nvidia),
        " ".join(filter(None, ["torch", ops.flash_implementation()])),
        HEAD_DIMS,
        tags=("flash",),
        bind_varlen=_bind_varlen if on_nvidia else None,
        grouped_kv=on_nvidia,
        uneven_causal=False,
        layout="query",
        calls_sdpa=False,
        in_graph=True,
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
