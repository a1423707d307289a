"""The variants of the forward that each GPU may run."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnsel.kernels.forward import hopper_schedule, portable
from attnsel.kernels.forward.quantise import quantise
from attnsel.kernels.forward.tile_lists import TileLists
from attnsel.kernels.groups import head_groups, keep_of
from attnsel.kernels.lse import make_natural
from attnsel.kernels.masking import is_tiled, kept_keys
from attnsel.kernels.numerics import TRITON
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import Scheme, ValueFormat, padded_head_dim
from attnsel.kernels.visible_tiles import for_queries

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
        mask: torch.Tensor | None,
        *,
        causal: bool,
        scale: float,
        lse: bool = False,
        max_error: float = math.inf,
    ) -> list[torch.Tensor]:
        """The launcher. A head that is sure to miss `max_error` is skipped, and gives NaN."""
        output = program.empty_like(query)
        sums = program.empty(torch.float32, *query.shape[:3]) if lse else None
        for own, shared in head_groups(query, key):
            part, lists = keep_of(mask, own), None
            tensors = (query[own], key[shared], value[shared], kept_keys(part))
            operands = quantise(program, *tensors, scale, self.formats, max_error=max_error)
            if part is not None and is_tiled(part):
                sizes = (key.shape[2], (self.block_rows, self.formats.keys_per_tile))
                listed = for_queries(program, part, query[own], operands.key_counts, *sizes)
                lists = TileLists(listed, part)
            self.attend(
                program, operands, output[own], None if sums is None else sums[own], causal, lists
            )
            if sums is not None:
                make_natural(program, sums[own], operands, self.formats.weight_peak)
        return [output] if sums is None else [output, sums]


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
