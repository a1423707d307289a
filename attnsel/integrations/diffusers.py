"""Switching diffusers' processors that bypass SDPA over to it, where the two agree."""

from __future__ import annotations

import copy
import math
import sys
from typing import Any

from torch import nn

from attnsel.routing.switch import Switch

_MODULE = "diffusers.models.attention_processor"
_SDPA_PROCESSORS = {
    "AttnProcessor": "AttnProcessor2_0",
    "XFormersAttnProcessor": "AttnProcessor2_0",
    "SlicedAttnProcessor": "AttnProcessor2_0",
    "AttnAddedKVProcessor": "AttnAddedKVProcessor2_0",
    "XFormersAttnAddedKVProcessor": "AttnAddedKVProcessor2_0",
    "SlicedAttnAddedKVProcessor": "AttnAddedKVProcessor2_0",
    "XFormersJointAttnProcessor": "JointAttnProcessor2_0",
    "IPAdapterAttnProcessor": "IPAdapterAttnProcessor2_0",
    "IPAdapterXFormersAttnProcessor": "IPAdapterAttnProcessor2_0",
    "CustomDiffusionAttnProcessor": "CustomDiffusionAttnProcessor2_0",
    "CustomDiffusionXFormersAttnProcessor": "CustomDiffusionAttnProcessor2_0",
}


def _is_stock(owner: object, name: str) -> bool:
    """Nobody has replaced this method, as prompt editors do to see the attention weights."""
    code = getattr(getattr(owner, name), "__code__", None)
    return code is not None and code.co_filename == sys.modules[_MODULE].__file__


def _agrees_with_sdpa(
    layer: Any, old: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """The SDPA processors fix the scale, and add norms that the older ones leave out."""
    has_norms = layer.norm_q is not None or layer.norm_k is not None
    if "Joint" in type(old).__name__:  # its SDPA twin has the norms, and drops the mask
        differs = kwargs.get("attention_mask", args[2] if args[2:] else None) is not None
    else:
        differs = has_norms or ("Sliced" in type(old).__name__ and layer.spatial_norm is not None)
    return (
        not differs
        and math.isclose(layer.scale, (layer.inner_dim // layer.heads) ** -0.5)
        and _is_stock(layer, "get_attention_scores")
        and _is_stock(type(old), "__call__")
    )


def _to_sdpa_processor(layer: Any, old: Any) -> Switch | None:
    kind = type(old)
    twin = getattr(sys.modules.get(_MODULE), _SDPA_PROCESSORS.get(kind.__name__, "-"), None)
    if kind.__module__ != _MODULE or twin is None or not _agrees_with_sdpa(layer, old, (), {}):
        return None
    new = object.__new__(twin)
    new.__dict__ = vars(old)  # so that an IP-Adapter's scale is set for both
    return Switch("processor", old, new, is_exact=_agrees_with_sdpa)


def _to_native_backend(old: Any) -> Switch | None:
    dispatch: Any = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(dispatch, "_AttentionBackendRegistry", None)
    if registry is None or not hasattr(old, "_attention_backend"):
        return None
    native = dispatch.AttentionBackendName.NATIVE
    if (old._attention_backend or registry.get_active_backend()[0]) == native:
        return None
    new = copy.copy(old)  # the original may be shared with another model
    new._attention_backend = native
    return Switch("processor", old, new)


def switch_for(layer: nn.Module) -> Switch | None:
    if not hasattr(layer, "set_processor"):
        return None
    processor = getattr(layer, "processor", None)
    return _to_sdpa_processor(layer, processor) or _to_native_backend(processor)


def is_softmax_free(module: nn.Module) -> bool:
    """Linear attention, as in Sana, has no call to route."""
    return "Linear" in type(getattr(module, "processor", None)).__name__
