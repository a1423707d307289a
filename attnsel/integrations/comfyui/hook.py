"""ComfyUI's attention calls, as calls into attnsel. The calls are traceable."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnsel.routing import entry
from attnsel.routing.mode import is_inside_layer

SLOT = "optimized_attention_override"
FUNCTIONS = ("optimized_attention", "optimized_attention_masked")


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    **_: object,
) -> torch.Tensor:
    if not skip_reshape:  # [B, S, H * D]
        dim = q.shape[-1] // heads
        q, k, v = [x.reshape(*x.shape[:2], -1, dim).transpose(1, 2) for x in (q, k, v)]
    if mask is not None and mask.dim() == 3:  # SDPA would take its batch for heads
        mask = mask[:, None]
    exact = not low_precision_attention or attn_precision == torch.float32
    out = entry.call(None, q, k, v, mask, scale=scale, enable_gqa=enable_gqa, exact=exact)[0]
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def hook(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Another model that is handed these options, such as a ControlNet, keeps its attention."""
    return _attend(*args, **kwargs) if is_inside_layer() else original(*args, **kwargs)


@functools.cache  # compiled code checks which function it calls
def _passing_hook(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def optimized_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        options = kwargs.get("transformer_options") or {}
        if SLOT not in options:
            kwargs["transformer_options"] = {**options, SLOT: hook}
        return function(*args, **kwargs)

    return optimized_attention


@contextlib.contextmanager
def passed_everywhere() -> Iterator[None]:
    """Some of ComfyUI's models call attention without the options that hold the hook."""
    modules = [vars(m) for name, m in list(sys.modules.items()) if name.startswith("comfy.ldm.")]
    found = [(each, name, each[name]) for each in modules for name in FUNCTIONS if name in each]
    for module, name, function in found:
        module[name] = _passing_hook(function)
    try:
        yield
    finally:
        for module, name, function in found:
            module[name] = function
