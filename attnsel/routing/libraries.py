"""Switching diffusers and transformers layers that bypass SDPA over to it, and back."""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any, NamedTuple

from torch import nn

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


class _Switch(NamedTuple):
    on_config: bool
    attribute: str
    before: object
    after: object


_switches: weakref.WeakKeyDictionary[nn.Module, _Switch] = weakref.WeakKeyDictionary()


def _sdpa_processor(layer: Any) -> object | None:
    """A copy of the layer's processor that calls SDPA. The original may be shared."""
    processor = getattr(layer, "processor", None)
    kind = type(processor)
    if (
        kind.__module__ == "diffusers.models.attention_processor"
        and kind.__name__ in _SDPA_PROCESSORS
    ):
        # The two generations disagree on these, so a swap would change the result.
        if not layer.scale_qk or layer.norm_q is not None or layer.norm_k is not None:
            return None
        replacement = copy.copy(processor)
        replacement.__class__ = getattr(
            sys.modules[kind.__module__], _SDPA_PROCESSORS[kind.__name__]
        )
        return replacement

    dispatch: Any = sys.modules.get("diffusers.models.attention_dispatch")
    if dispatch is None or not hasattr(processor, "_attention_backend"):
        return None
    native = dispatch.AttentionBackendName.NATIVE
    own = getattr(processor, "_attention_backend")  # noqa: B009
    if (own or dispatch._AttentionBackendRegistry.get_active_backend()[0]) == native:
        return None
    replacement = copy.copy(processor)
    setattr(replacement, "_attention_backend", native)  # noqa: B010
    return replacement


def _planned_switch(module: Any) -> _Switch | None:
    if hasattr(module, "set_processor") and (processor := _sdpa_processor(module)) is not None:
        return _Switch(False, "processor", module.processor, processor)
    if not getattr(type(module), "_supports_sdpa", False):
        return None
    config = getattr(module, "config", None)
    attribute = "_attn_implementation_internal"  # the public setter also rewrites sub-configs
    current = getattr(config, attribute, "sdpa")
    # transformers' SDPA path has no soft cap, and no attention weights to return.
    needs_scores = any(
        getattr(config, n, None) for n in ("attn_logit_softcapping", "output_attentions")
    )
    return None if current == "sdpa" or needs_scores else _Switch(True, attribute, current, "sdpa")


def switch_to_sdpa(module: nn.Module) -> bool:
    """Whether anything was switched."""
    switch = _planned_switch(module)
    if switch is not None:
        setattr(module.config if switch.on_config else module, switch.attribute, switch.after)
        _switches[module] = switch
    return switch is not None


def switch_back(module: nn.Module) -> None:
    switch = _switches.pop(module, None)
    if switch is None:
        return
    holder = module.config if switch.on_config else module
    if getattr(holder, switch.attribute) == switch.after:  # else the user has chosen since
        if hasattr(switch.before, "_parallel_config"):  # it may have been enabled since
            vars(switch.before)["_parallel_config"] = getattr(switch.after, "_parallel_config")  # noqa: B009
        setattr(holder, switch.attribute, switch.before)


def is_softmax_free(module: nn.Module) -> bool:
    """Linear attention, as in Sana, has no call to route."""
    return "Linear" in type(getattr(module, "processor", None)).__name__
