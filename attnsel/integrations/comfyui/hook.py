"""ComfyUI's attention calls, as calls into attnsel. The calls are traceable."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnsel.routing import entry
from attnsel.routing.mode import current_route, is_inside_layer

SLOT = "optimized_attention_override"
_COMFYUIS = "comfy.ldm.modules.attention"
FUNCTIONS = ("optimized_attention", "optimized_attention_masked")


def _unrecorded() -> contextlib.AbstractContextManager[Any]:
    """ComfyUI replays a block's allocations, and ours differ between calls or outlive them."""
    if torch.compiler.is_dynamo_compiling():
        return contextlib.nullcontext()
    prefetch = sys.modules.get("comfy.model_prefetch")
    return getattr(prefetch, "pause_malloc_graph", contextlib.nullcontext)()


def _attend(
    q: Any,
    k: Any,
    v: Any,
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
    if not isinstance(q, torch.Tensor):  # containers, which hand over the only references
        q, k, v = q.take(), k.take(), v.take()
    if not skip_reshape:  # [B, S, H * D]
        dim = q.shape[-1] // heads
        q, k, v = [x.reshape(*x.shape[:2], -1, dim).transpose(1, 2) for x in (q, k, v)]
    if mask is not None and mask.dim() == 3:  # SDPA would take its batch for heads
        mask = mask[:, None]
    exact = not low_precision_attention or attn_precision == torch.float32
    with _unrecorded():
        out = entry.call(None, q, k, v, mask, scale=scale, enable_gqa=enable_gqa, exact=exact)[0]
    del q, k, v  # before the output is copied
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def _is_ours() -> bool:
    """A ControlNet is handed the same options, and a recipe's layer has its own kernel."""
    route = current_route()
    return is_inside_layer() and not (route is not None and route.is_left_to_program)


def hook(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return _attend(*args, **kwargs) if _is_ours() else original(*args, **kwargs)


def _hook_for_containers(*args: Any, **kwargs: Any) -> torch.Tensor:
    """ComfyUI passes no original function here."""
    if _is_ours():
        return _attend(*args, **kwargs)
    return sys.modules[_COMFYUIS].optimized_attention(*args, **kwargs)  # type: ignore[no-any-return]


hook.container_function = _hook_for_containers  # type: ignore[attr-defined]


@functools.cache  # compiled code checks which function it calls
def _passing_hook(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def optimized_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        options = dict(kwargs.get("transformer_options") or {})
        if options.pop(SLOT, hook) is hook:  # ComfyUI follows a recipe only where there is none
            kwargs["transformer_options"] = {**options, SLOT: hook} if _is_ours() else options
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


def is_started_in_8_bits() -> bool:
    """By --use-sage-attention or --use-ck-attention."""
    name = getattr(getattr(sys.modules.get(_COMFYUIS), FUNCTIONS[0], None), "__name__", "")
    return "sage" in name or "int8" in name
