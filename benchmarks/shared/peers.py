"""The kernels that attnsel is compared with, called directly so that no adapter slows them."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnsel

Attention = Callable[..., torch.Tensor]
OURS = ("int8_fp8", "int8_full", "int8")
NO_BUDGET = 1e9
EXACT = ("cudnn", "flash3")


def _cudnn(*tensors: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*tensors)  # type: ignore[arg-type]


def _flash3(*tensors: torch.Tensor) -> torch.Tensor:
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    output: torch.Tensor = function(*(x.transpose(1, 2) for x in tensors))
    return output.transpose(1, 2)


def without_cudnn(*tensors: torch.Tensor) -> torch.Tensor:
    """SDPA as it is on a GeForce card: flash without a mask, and efficient with one."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return F.scaled_dot_product_attention(*tensors)  # type: ignore[arg-type]


def candidates(max_error: float | None = None) -> dict[str, Attention]:
    """cuDNN, the peers that are installed, and attnsel's kernels."""
    found: dict[str, Attention] = {"cudnn": _cudnn}
    if versions().get("sageattention", "").startswith("2."):
        from sageattention import sageattn

        found["sage"] = sageattn
    if "comfy-kitchen" in versions():
        found["kitchen"] = importlib.import_module("comfy_kitchen").int8_attention
    if "flash-attn-3" in versions():
        found["flash3"] = _flash3
    ours = functools.partial(attnsel.attention, max_error=max_error)
    return found | {name: functools.partial(ours, backend=name) for name in OURS}


def versions() -> dict[str, str]:
    found = {"card": "none"}
    if torch.cuda.is_available():
        found = {"card": torch.cuda.get_device_name(), "cudnn": str(torch.backends.cudnn.version())}
    for name in ("torch", "triton", "sageattention", "comfy-kitchen", "flash-attn-3", "diffusers"):
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found
