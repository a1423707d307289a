"""The kernel variants that each GPU may run, and the check that one must pass first."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from attnsel.core.advice.messages import one_line
from attnsel.kernels.forward import hopper_schedule, portable
from attnsel.kernels.forward.quantise import Operands, quantise, removed_logits
from attnsel.kernels.forward.tile_lists import TileLists
from attnsel.kernels.numerics import TRITON
from attnsel.kernels.scheme import LOG2_E, Scheme, ValueFormat, padded_head_dim

# A sound kernel is within 0.05 on the check's inputs, and a miscompiled one is nowhere near.
TOLERANCE = 0.08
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
    formats: Scheme
    attend: Callable[[Operands, torch.Tensor, torch.Tensor | None, bool, TileLists | None], None]
    """Fills the output, and if it is given a tensor for it, log2 of each row's sum of P."""
    block_rows: int

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        keep: torch.Tensor | None,
        causal: bool,
        scale: float,
        lse: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`lse`, a contiguous float32 [B, H, Sq], is filled with each row's log-sum-exp."""
        output = empty_output(query)
        operands = quantise(query, key, value, keep, scale, self.formats)
        self.attend(operands, output, lse, causal, None)
        if lse is not None:
            lse += removed_logits(operands) - math.log2(self.formats.weight_peak)
            lse /= LOG2_E
        return output


def empty_output(query: torch.Tensor) -> torch.Tensor:
    """In the query's order of heads and rows, so that merging the heads copies nothing."""
    batch, heads, length, head_dim = query.shape
    if query.stride(1) < query.stride(2):
        return query.new_empty(batch, length, heads, head_dim).transpose(1, 2)
    return query.new_empty(query.shape)


def _portable(gpu: GpuInfo, dim: int, values: ValueFormat, fp16_accumulation: bool) -> Variant:
    shape = portable.tiling(gpu.has_wgmma, dim, values)
    formats = Scheme(values, shape.keys, fp16_accumulation)
    name = "portable kernel, float16 sums" if fp16_accumulation else "portable kernel"
    attend = functools.partial(portable.attend, formats=formats, shape=shape)
    return Variant(name, formats, attend, shape.rows)


def _hopper(gpu: GpuInfo, values: ValueFormat) -> Variant:
    def attend(*arguments: Any) -> None:
        from attnsel.kernels.forward import hopper

        hopper.attend(gpu.sm_count, *arguments)

    formats = Scheme(values, 128, integer_softmax=values == "e4m3")
    return Variant(HOPPER, formats, attend, hopper_schedule.GROUPS * hopper_schedule.GROUP_ROWS)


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


class KernelKey(NamedTuple):
    """Everything that a kernel is compiled for."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    values: ValueFormat
    causal: bool
    masked: bool
    lse: bool = False


def device_of(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def seeded_call(
    kernel_key: KernelKey,
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None, float, torch.Tensor]:
    """On the CPU: a small q, k and v, the keys to keep, the scale, and the scores in float64."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(1, 2, length, kernel_key.head_dim, generator=generator, device="cpu").to(
            kernel_key.dtype
        )
        for length in (200, 333, 333)
    )
    keep = torch.arange(333, device="cpu")[None] % 5 != 2
    scale = kernel_key.head_dim**-0.5
    scores = query.double() @ key.double().mT * scale
    if kernel_key.masked:
        scores.masked_fill_(~keep, float("-inf"))
    if kernel_key.causal:
        scores.masked_fill_(torch.ones_like(scores).triu(1).bool(), float("-inf"))
    return (query, key, value), keep if kernel_key.masked else None, scale, scores


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (actual.cpu() - expected).square().sum().sqrt() / expected.square().sum().sqrt()


def _error_against_float64(variant: Variant, kernel_key: KernelKey) -> float:
    tensors, keep, scale, scores = seeded_call(kernel_key)
    expected = scores.softmax(-1) @ tensors[2].double()
    query, key, value = (x.to(kernel_key.device) for x in tensors)
    keep = None if keep is None else keep.to(kernel_key.device)
    lse = query.new_empty(query.shape[:3], dtype=torch.float32) if kernel_key.lse else None
    actual = variant(query, key, value, keep, kernel_key.causal, scale, lse)
    errors = [relative_error(actual, expected)]
    if lse is not None:  # its difference is the relative error of the row's sum
        errors.append((lse.cpu() - scores.logsumexp(-1)).square().mean().sqrt())
    return float(torch.stack(errors).max())


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Choice = TypeVar("_Choice", bound=_Named)


def first_sound(
    choices: Sequence[_Choice],
    error_of: Callable[[_Choice, KernelKey], float],
    kernel_key: KernelKey,
) -> tuple[_Choice | None, tuple[str, ...]]:
    """The first that compiles and is right on this device, and why not those before it."""
    if kernel_key.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attnsel: run this call once before capturing it in a CUDA graph.")
    failures = []
    for choice in choices:
        try:
            with device_of(kernel_key.device):
                error = error_of(choice, kernel_key)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            failures.append(f"the {choice.name} failed with {one_line(failure)}")
            continue
        if error < TOLERANCE:
            return choice, tuple(failures)
        failures.append(f"the {choice.name} had a relative error of {error:.2f} against float64")
    return None, tuple(failures)


@functools.cache
def verified_variant(kernel_key: KernelKey) -> tuple[Variant | None, tuple[str, ...]]:
    choices = variants(gpu_of(kernel_key.device), kernel_key.head_dim, kernel_key.values)
    return first_sound(choices, _error_against_float64, kernel_key)
