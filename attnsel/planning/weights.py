"""Naming the float32 weights that make an attention layer send float32 tensors."""

from __future__ import annotations

import torch
from torch import nn


def _owners(layer: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    owners = [(prefix, layer)]
    # kohya-style adapters live outside the model, and replace a projection's forward.
    adapter = getattr(vars(layer).get("forward"), "__self__", layer)
    if adapter is not layer and isinstance(adapter, nn.Module):
        parts = adapter.named_modules(prefix=prefix)
        owners += [(name, part) for name, part in parts if part is not layer]
    peft_adapters = getattr(layer, "adapter_layer_names", ())  # these cast their result back
    for name, child in layer.named_children():
        if name not in peft_adapters:
            owners += _owners(child, f"{prefix}.{name}" if prefix else name)
    return owners


def float32_weights(layer: nn.Module) -> list[str]:
    """The names of the parts of `layer` that hold float32 parameters."""
    names = (
        owner_name or parameter_name
        for owner_name, owner in _owners(layer)
        for parameter_name, parameter in owner.named_parameters(recurse=False)
        if parameter.dtype == torch.float32
    )
    return list(dict.fromkeys(names))
