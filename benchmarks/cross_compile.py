"""Compiling the INT8 kernels for a GPU that this machine need not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnsel.kernels.backward import training
from attnsel.kernels.forward.variants import GpuInfo, Variant


def compiled_by(gpu: GpuInfo, launch: Callable[[], object]) -> list[Any]:
    """Triton's compiled kernels, in the order in which `launch` would have run them."""
    driver = mock.Mock(
        get_current_device=lambda: gpu.capability,  # Triton keeps kernels for each device
        get_current_target=lambda: GPUTarget(
            "cuda", 10 * gpu.capability[0] + gpu.capability[1], 32
        ),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch()
    return compiled


def compile_for(
    gpu: GpuInfo,
    variant: Variant,
    head_dim: int,
    dtype: torch.dtype,
    causal: bool,
    masked: bool,
    lse: bool = False,
    backward: bool = False,
) -> list[Any]:
    """The kernels of one call. Attention's are last."""
    tensor = torch.zeros(1, 2, 16, head_dim, dtype=dtype)
    keep = torch.ones(1, 16, dtype=torch.bool) if masked else None
    call = (tensor, tensor, tensor, keep, causal, 1.0)

    def train() -> None:
        for passes in training.passes_after(variant, deterministic=False):
            passes.backward(passes.forward(*call), tensor, causal, 1.0)

    sums = torch.zeros(1, 2, 16) if lse else None
    return compiled_by(gpu, train if backward else lambda: variant(*call, sums))
