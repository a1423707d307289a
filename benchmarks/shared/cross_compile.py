"""Compiling a launcher's kernels for a GPU that this machine need not have."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnsel.kernels.forward.variants import GpuInfo
from attnsel.kernels.program import Launcher, Recorder


def compiled_by(gpu: GpuInfo, launcher: Launcher, *inputs: torch.Tensor | None) -> list[Any]:
    """Triton's compiled kernels, in the order of their launches. `inputs` are meta tensors."""
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    # Triton keeps kernels for each device.
    driver = mock.Mock(get_current_device=lambda: gpu.capability, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    recorder = Recorder()
    launcher(recorder, *inputs)
    return [step.compiled() for step in recorder.steps if step.grid]
