"""The variants of the forward that each GPU may run."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from attnsel.kernels.forward import hopper_schedule, portable
from attnsel.kernels.forward.quantise import key_means, quantise
from attnsel.kernels.numerics import TRITON
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import LOG2_E, Scheme, ValueFormat, padded_head_dim

HOPPER = "Hopper kernel"
_FP8_ACCUMULATES_IN_FP16 = TRITON >= (3, 5)


class GpuInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int

    @property
    def has_wgmma(self) -> bool:
        """Or its successor. With Triton's DISABLE_MMA_V3=1, Hopper runs as a GeForce card does."""
        return self.capability[0] in (9, 10) and os.environ.get("DISABLE_MMA_V3") != "1"


class Variant(NamedTuple):
    name: str
    gpu: GpuInfo
    formats: Scheme
    attend: Callable[..., None]
    """Fills the output, and if it is given a tensor for it, log2 of each row's sum of P."""
    block_rows: int

    def forward(
        self,
        program: Recorder,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        keep: torch.Tensor | None,
        *,
        causal: bool,
        scale: float,
        lse: Literal["none", "natural", "for the backward"] = "none",
    ) -> list[torch.Tensor]:
        """The launcher. The backward's log-sum-exp is in log2 units, with K centred."""
        output = program.empty_like(query)
        sums = None if lse == "none" else program.empty(torch.float32, *query.shape[:3])
        operands = quantise(program, query, key, value, keep, scale, self.formats)
        self.attend(program, operands, output, sums, causal, None)
        if lse == "natural":
            means, peak = key_means(program, operands), self.formats.weight_peak
            program.call(_to_natural_log, sums, query, means, operands.log2_scale, peak)
        return [output] if sums is None else [output, sums]


def _to_natural_log(
    lse: torch.Tensor, query: torch.Tensor, means: torch.Tensor, log2_scale: float, peak: float
) -> None:
    """With what centring K took from each row's logits put back."""
    means = means.repeat_interleave(query.shape[1] // means.shape[1], 1)
    # Not a matrix product, which autocast or TF32 would round.
    lse += (query * means[:, :, None]).sum(3) * log2_scale - math.log2(peak)
    lse /= LOG2_E


def _portable(gpu: GpuInfo, dim: int, values: ValueFormat, fp16_accumulation: bool) -> Variant:
    shape = portable.tiling(gpu.has_wgmma, dim, values)
    formats = Scheme(values, shape.keys, fp16_accumulation)
    name = "portable kernel, float16 sums" if fp16_accumulation else "portable kernel"
    attend = functools.partial(portable.attend, formats=formats, shape=shape)
    return Variant(name, gpu, formats, attend, shape.rows)


def _hopper(gpu: GpuInfo, values: ValueFormat) -> Variant:
    def attend(*arguments: Any) -> None:
        from attnsel.kernels.forward import hopper

        hopper.attend(gpu.sm_count, *arguments)

    formats = Scheme(values, 128, integer_softmax=values == "e4m3")
    return Variant(
        HOPPER, gpu, formats, attend, hopper_schedule.GROUPS * hopper_schedule.GROUP_ROWS
    )


def variants(gpu: GpuInfo, head_dim: int, values: ValueFormat) -> list[Variant]:
    """Fastest first."""
    dim = padded_head_dim(head_dim)
    general = _portable(gpu, dim, values, fp16_accumulation=False)
    if values == "int8":
        return [general]
    if gpu.capability == (9, 0) and gpu.has_wgmma and dim <= 128:
        return [_hopper(gpu, values), general]
    if "GeForce" in gpu.name and (_FP8_ACCUMULATES_IN_FP16 or values == "float16"):
        return [_portable(gpu, dim, values, fp16_accumulation=True), general]
    return [general]


def gpu_of(device: torch.device) -> GpuInfo:
    if device.type != "cuda":
        return GpuInfo("Triton's interpreter", (8, 9), 1)
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    return GpuInfo(properties.name, capability, properties.multi_processor_count)
