"""SageAttention 1 and 2. Both swallow unknown keywords, so none is passed on trust."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator

import torch

from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Fault, Limits
from attnsel.core.platform import Platform, capability, package

_PACKAGE = Requirement("sageattention", "sageattention", "sageattn")
# The extension that version 2 needs on each card; sm86 runs a Triton kernel.
_EXTENSIONS = {
    (8, 0): "_qattn_sm80",
    (8, 6): None,
    (8, 9): "_qattn_sm89",
    (9, 0): "_qattn_sm90",
    (12, 0): "_qattn_sm89",
    (12, 1): "_qattn_sm89",
}
_BLOCK = 64
_VALUE_PEAK = 512  # a block of such values still sums within float16
_NEGLIGIBLE = 0.004  # a third of Sage's own error

Sageattn = Callable[..., torch.Tensor]


def _call(sageattn: Sageattn, inputs: Inputs) -> torch.Tensor:
    causal, scale = inputs.is_causal, inputs.scale
    return sageattn(*inputs[:3], tensor_layout="HND", is_causal=causal, sm_scale=scale)


def _run_version_1(sageattn: Sageattn, inputs: Inputs) -> torch.Tensor:
    query, key, value = inputs[:3]
    output = _call(sageattn, inputs.with_tensors(query, key.clone(), value))  # it overwrites k
    # The zeros that fill its last block of keys take part in the softmax. Attending to ones
    # measures the share that is left for the real keys.
    if not inputs.is_causal and -key.shape[2] % _BLOCK > _NEGLIGIBLE * key.shape[2]:
        ones = torch.ones_like(value)
        output = output / _call(sageattn, inputs.with_tensors(query, key.clone(), ones))
    return output


@contextlib.contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """Version 2 launches there whichever stream is current."""
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if current == default:
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attnsel: SageAttention 2 cannot be captured in a CUDA graph; use int8.")
    default.wait_stream(current)
    with torch.cuda.stream(default):
        yield
    current.wait_stream(default)


def _run_version_2(sageattn: Sageattn, inputs: Inputs) -> torch.Tensor:
    if not inputs.query.is_cuda:
        return _call(sageattn, inputs)
    with _on_default_stream(inputs.query.device):
        output = _call(sageattn, inputs)
    output.record_stream(torch.cuda.current_stream(output.device))
    return output


def _run_in_range(run: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> torch.Tensor:
    """Scale each head's values by a power of two, since P.V may be summed in float16."""
    query, key, value = inputs[:3]
    peak: torch.Tensor = torch.linalg.vector_norm(
        value, float("inf"), dim=(2, 3), keepdim=True
    ).float()
    factor = (peak / _VALUE_PEAK).log2().ceil().clamp_min(0).exp2().to(value.dtype)
    with torch.cuda.device(query.get_device()):  # version 2 changes it and never changes it back
        output = run(inputs.with_tensors(query, key, value / factor))
    return output * factor.repeat_interleave(query.shape[1] // key.shape[1], 1)


def _run_in_fp8(run: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> torch.Tensor:
    """FP8 values need no scaling, but a channel of zeros is divided by its peak."""
    with torch.cuda.device(inputs.query.get_device()):
        output = run(inputs)
    silent = torch.linalg.vector_norm(inputs.value, float("inf"), dim=2, keepdim=True) == 0
    groups = inputs.query.shape[1] // inputs.key.shape[1]
    return output.masked_fill_(silent.repeat_interleave(groups, 1), 0.0)


def _is_version_2(platform: Platform) -> bool:
    found = package(platform, _PACKAGE.distribution)
    return found is not None and not found.version.startswith(("0.", "1."))


def _limits(platform: Platform, call: Call) -> Limits:
    return Limits(
        devices=("cuda",) if _is_version_2(platform) else ("cuda", "rocm"),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=128,
        dense_mask=False,
        dropout=False,
    )


def _other_faults(platform: Platform, call: Call) -> Iterator[Fault]:
    yield from _PACKAGE.faults(platform)
    card = capability(platform)
    if _is_version_2(platform) and card >= (8, 0) and card not in _EXTENSIONS:
        yield "device", f"SageAttention 2 has no kernel for {platform.gpus[0]}.", "Use int8."


def _load(platform: Platform, call: Call) -> Kernel:
    module = importlib.import_module(_PACKAGE.module)
    version_2 = hasattr(module, "sageattn_qk_int8_pv_fp16_cuda")
    if version_2 and (extension := _EXTENSIONS.get(capability(platform))):
        importlib.import_module(f"sageattention.{extension}")  # the package hides this failure
    run = functools.partial(_run_version_2 if version_2 else _run_version_1, module.sageattn)
    guard = _run_in_fp8 if version_2 and capability(platform) >= (8, 9) else _run_in_range
    source = _PACKAGE.source(platform)
    return Kernel(functools.partial(guard, run), source, (64, 128), uneven_causal=False)


BACKEND = Backend(
    "sage",
    "SageAttention",
    _limits,
    _load,
    exact=False,
    aliases=("sageattn", "sage_attention", "sage_varlen"),
    requirements=(_PACKAGE,),
    other_faults=_other_faults,
)
