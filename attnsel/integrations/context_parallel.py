"""diffusers' Ulysses and ring attention, on the layer's backend and with gradients.

diffusers' own backward runs SDPA again outside the layer, and its ring gathers all the keys.
Its template is wrapped while any layer that can use it is routed.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnsel.core.errors import UsageError
from attnsel.dispatch.exchange import regroup
from attnsel.routing import entry
from attnsel.routing.mode import is_inside_layer

_MODULE, _TEMPLATE = "diffusers.models.attention_dispatch", "_templated_context_parallel_attention"
_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _whole_mask(mask: torch.Tensor | None, local_keys: int, mesh: Any) -> torch.Tensor | None:
    """As in diffusers, a mask as long as this rank's keys is this rank's part."""
    if mask is None or mask.shape[-1] != local_keys:
        return mask
    if mask.dim() > 1 and mask.shape[-2] > 1:
        raise UsageError(
            "Under context parallelism, a mask over this rank's queries and keys does not say "
            "which of the other ranks' keys they see. Pass a [batch, 1, 1, keys] mask."
        )
    if mask.dtype == torch.bool:
        return regroup(mask.byte(), None, -1, mesh.get_group()).bool()
    return regroup(mask, None, -1, mesh.get_group())


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
    config: Any,
) -> torch.Tensor:
    """On [B, S, H, D] tensors that hold this rank's part of the sequence."""
    ulysses, ring = config._ulysses_mesh, config._ring_mesh
    if config.ulysses_degree > 1:
        if query.shape[2] % ulysses.size():
            raise UsageError(f"{query.shape[2]} heads do not divide among {ulysses.size()} ranks.")
        if enable_gqa and key.shape[2] % ulysses.size():  # each rank needs whole groups
            copies = ulysses.size() // math.gcd(key.shape[2], ulysses.size())
            key, value = (x.repeat_interleave(copies, 2) for x in (key, value))
        mask = _whole_mask(mask, key.shape[1], ulysses)
        if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
            mask = mask.chunk(ulysses.size(), -3)[config._ulysses_local_rank]
        query, key, value = (regroup(x, 2, 1, ulysses.get_group()) for x in (query, key, value))
    group = ""
    if config.ring_degree > 1:
        mask, group = _whole_mask(mask, key.shape[1], ring), ring.get_group().group_name
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "scale": scale,
        "enable_gqa": enable_gqa,
        "ring": group,
        "ring_is_uneven": getattr(config, "ring_anything", False),
    }
    output = entry.call(None, query, key, value, mask, **options)[0]
    output = output.transpose(1, 2)
    return regroup(output, 1, 2, ulysses.get_group()) if config.ulysses_degree > 1 else output


def _wrapped(template: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(template)
    def routed_template(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 9 or not is_inside_layer():
            return template(*args, **kwargs)
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, return_lse = args
        config = kwargs["_parallel_config"].context_parallel_config
        # diffusers refuses these itself, or has only a forward, whose SDPA call is caught.
        refused = is_causal or return_lse
        uneven_mask = mask is not None and getattr(config, "ring_anything", False)
        if refused or uneven_mask or getattr(config, "ulysses_anything", False):
            return template(*args, **kwargs)
        return _attend(query, key, value, mask, dropout_p, scale, enable_gqa, config)

    vars(routed_template)["is_routed"] = True
    return routed_template


def serve(layer: nn.Module) -> None:
    template = getattr(sys.modules.get(_MODULE), _TEMPLATE, None)
    if template is not None and hasattr(getattr(layer, "processor", None), "_parallel_config"):
        _layers.add(layer)
        if not hasattr(template, "is_routed"):
            setattr(sys.modules[_MODULE], _TEMPLATE, _wrapped(template))


def release(layer: nn.Module) -> None:
    _layers.discard(layer)
    template: Any = getattr(sys.modules.get(_MODULE), _TEMPLATE, None)
    if not _layers and hasattr(template, "is_routed"):
        setattr(sys.modules[_MODULE], _TEMPLATE, template.__wrapped__)
