"""SDPA's kernels, and torch's own choice among them."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from attnsel.compat.names import hint, private, required, without_modes
from attnsel.core.spec import CallSpec

SDPA = private("_C._nn.scaled_dot_product_attention", F.scaled_dot_product_attention)
"""The original, whoever has patched `F`."""
ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention
ATEN_SDPA_OVERLOAD = ATEN_SDPA.default

# Unlike torch.nn.attention.sdpa_kernel, these pick a kernel without touching process-wide flags.
_KERNELS = {
    "cudnn": "_scaled_dot_product_cudnn_attention",
    "efficient": "_scaled_dot_product_efficient_attention",
    "flash": "_scaled_dot_product_flash_attention",
    "flash_varlen": "ops.aten._flash_attention_forward",
    "cpu_flash": "_scaled_dot_product_flash_attention_for_cpu",
    "math": "_scaled_dot_product_attention_math",
}
TorchChoice = Literal["math", "flash", "efficient", "cudnn", "none", "unknown"]
_CHOICES: dict[int, TorchChoice] = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}


def kernel(name: str, in_graph: bool = False) -> Any:
    """One kernel's op. An adapter asks as it loads, so that a missing op is a rejection."""
    # The direct binding is quicker, but turns the lengths that it returns from symbols into ints.
    return required(f"ops.aten.{_KERNELS[name]}.default" if in_graph else _KERNELS[name])


def backward_of(name: str) -> Any:
    """That kernel's backward op. If this torch has none, calling it raises."""
    forward = _KERNELS[name].removeprefix("ops.aten.").removesuffix("_forward")
    return private(f"ops.aten.{forward}_backward.default")


def no_seed(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The seed and the offset for a backward without dropout, which does not read them."""
    unread = torch.empty(2, dtype=torch.int64, device=device)
    return unread, unread


def flash_implementation() -> str | None:
    """What has been activated in the place of torch's FlashAttention, such as "FA3"."""
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return current() if current else None


# The public getters are the same, behind one more Python call.
_cuda = torch.backends.cuda
_flash_on = private("_C._get_flash_sdp_enabled", _cuda.flash_sdp_enabled)
_efficient_on = private("_C._get_mem_efficient_sdp_enabled", _cuda.mem_efficient_sdp_enabled)
_cudnn_on = private("_C._get_cudnn_sdp_enabled", _cuda.cudnn_sdp_enabled)
_math_on = private("_C._get_math_sdp_enabled", _cuda.math_sdp_enabled)
_priority = private("_C._get_sdp_priority_order", tuple)
_cudnn_deterministic = private(
    "_C._get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic
)
_is_deterministic = private(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
_choose = private("_fused_sdp_choice", lambda *_, **__: None)


def switches() -> tuple[Any, ...]:
    """The fields of `Switches`, and then whether algorithms must be deterministic."""
    return (
        _flash_on(),
        _efficient_on(),
        _cudnn_on(),
        _math_on(),
        _cudnn_deterministic(),
        tuple(_priority()),
        _is_deterministic(),
    )


def _stand_in(spec: CallSpec, shape: tuple[int, ...], channel_stride: int) -> torch.Tensor:
    """A tensor of this shape in the memory of one row."""
    step, shape = 1 if channel_stride == 1 else 2, tuple(map(hint, shape))
    dtype = getattr(torch, spec.cast_dtypes[0])
    row = torch.empty(step * shape[3], dtype=dtype, device=spec.device)[::step]
    return row.expand(shape).requires_grad_(spec.training)


def torch_choice(spec: CallSpec, masked: bool) -> TorchChoice:
    """The kernel that torch's SDPA would run. "none" means that it would raise."""
    if spec.reshaped or len(set(spec.cast_dtypes)) > 1:
        return "math"
    with without_modes(), torch.enable_grad(), contextlib.ExitStack() as stack:
        if not _math_on():  # torch warns of its reasons when no kernel fits
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        layouts = zip(spec.shapes, spec.strides, strict=True)
        tensors = [_stand_in(spec, shape, strides[3]) for shape, strides in layouts]
        mask = _stand_in(spec, (1, 1, 1, spec.keys), 1).requires_grad_(spec.mask_gradient)
        try:
            number = _choose(
                *tensors, mask if masked else None, spec.dropout, spec.causal,
                enable_gqa=spec.grouped,
            )  # fmt: skip
        except NotImplementedError:  # a device that does not say, such as an Apple GPU
            return "unknown"
        except RuntimeError:
            return "none"
    return _CHOICES.get(number, "unknown")


def require_rocm_kernel(name: Literal["flash", "efficient"], spec: CallSpec) -> None:
    """The ops do not check the AMD GPU's architecture, as torch's own SDPA does."""
    x = _stand_in(spec, (1, 1, 8, -(-spec.head_dim // 8) * 8), 1)
    is_on, can_use = {
        "flash": (_flash_on, _cuda.can_use_flash_attention),
        "efficient": (_efficient_on, _cuda.can_use_efficient_attention),
    }[name]
    if is_on() and not can_use(_cuda.SDPAParams(x, x, x, None, 0.0, False, False)):
        raise RuntimeError(
            f"torch has no {name} kernel for this AMD GPU and head dim. On some cards, "
            "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 turns one on."
        )
