"""diffusers' Ulysses and ring attention, as differentiable exchanges around one routed call.

diffusers' own backward runs SDPA again outside the layer, and its ring needs a log-sum-exp that
most backends do not give. Its template is wrapped while any layer that can use it is routed.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from attnsel.core.errors import UsageError

_MODULE, _TEMPLATE = "diffusers.models.attention_dispatch", "_templated_context_parallel_attention"
_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _swap(parts: torch.Tensor, group: Any) -> torch.Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


class _Exchange(torch.autograd.Function):
    """Part i goes to rank i, and the result's part i comes from it."""

    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return _swap(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _swap(gradient, ctx.group), None


def _regroup(tensor: torch.Tensor, split: int | None, join: int, mesh: Any) -> torch.Tensor:
    """Deal out one dim, or with None send all of it to everyone, and join what comes back."""
    parts = [tensor] * mesh.size() if split is None else tensor.chunk(mesh.size(), split)
    received: torch.Tensor = _Exchange.apply(torch.stack(list(parts)), mesh.get_group())  # type: ignore[no-untyped-call]
    return torch.cat(received.unbind(), join)


def _gather_uneven(tensor: torch.Tensor, mesh: Any) -> torch.Tensor:
    lengths = _regroup(
        torch.tensor([tensor.shape[1]], device=tensor.device), None, 0, mesh
    ).tolist()
    padded = F.pad(tensor, (0, 0, 0, 0, 0, max(lengths) - tensor.shape[1]))
    parts = _regroup(padded, None, 1, mesh).chunk(len(lengths), 1)
    return torch.cat([part[:, :length] for part, length in zip(parts, lengths, strict=True)], 1)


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
        return _regroup(mask.byte(), None, -1, mesh).bool()
    return _regroup(mask, None, -1, mesh)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    scale: float | None,
    config: Any,
) -> torch.Tensor:
    """On [B, S, H, D] tensors that hold this rank's part of the sequence."""
    ulysses, ring = config._ulysses_mesh, config._ring_mesh
    if config.ulysses_degree > 1:
        if query.shape[2] % ulysses.size():
            raise UsageError(f"{query.shape[2]} heads do not divide among {ulysses.size()} ranks.")
        mask = _whole_mask(mask, key.shape[1], ulysses)
        if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
            mask = mask.chunk(ulysses.size(), -3)[config._ulysses_local_rank]
        query, key, value = (_regroup(x, 2, 1, ulysses) for x in (query, key, value))
    if config.ring_degree > 1 and getattr(config, "ring_anything", False):
        key, value = _gather_uneven(key, ring), _gather_uneven(value, ring)
    elif config.ring_degree > 1:
        mask = _whole_mask(mask, key.shape[1], ring)
        key, value = _regroup(key, None, 1, ring), _regroup(value, None, 1, ring)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, dropout_p, scale=scale)
    output = output.transpose(1, 2)
    return _regroup(output, 1, 2, ulysses) if config.ulysses_degree > 1 else output


def _wrapped(
    template: Callable[..., torch.Tensor], is_inside_layer: Callable[[], bool]
) -> Callable[..., torch.Tensor]:
    @functools.wraps(template)
    def routed_template(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 9 or not is_inside_layer():
            return template(*args, **kwargs)
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, return_lse = args
        config = kwargs["_parallel_config"].context_parallel_config
        # diffusers refuses these itself, or has only a forward, whose SDPA call is caught.
        refused = is_causal or enable_gqa or return_lse
        uneven_mask = mask is not None and getattr(config, "ring_anything", False)
        if refused or uneven_mask or getattr(config, "ulysses_anything", False):
            return template(*args, **kwargs)
        return _attend(query, key, value, mask, dropout_p, scale, config)

    vars(routed_template)["is_routed"] = True
    return routed_template


def serve(layer: nn.Module, is_inside_layer: Callable[[], bool]) -> None:
    template = getattr(sys.modules.get(_MODULE), _TEMPLATE, None)
    if template is not None and hasattr(getattr(layer, "processor", None), "_parallel_config"):
        _layers.add(layer)
        if not hasattr(template, "is_routed"):
            setattr(sys.modules[_MODULE], _TEMPLATE, _wrapped(template, is_inside_layer))


def release(layer: nn.Module) -> None:
    _layers.discard(layer)
    template: Any = getattr(sys.modules.get(_MODULE), _TEMPLATE, None)
    if not _layers and hasattr(template, "is_routed"):
        setattr(sys.modules[_MODULE], _TEMPLATE, template.__wrapped__)
