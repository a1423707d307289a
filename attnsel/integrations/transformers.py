"""Switching transformers' attention layers over to SDPA, where that is known to agree.

An eager model keeps its configuration, and so builds the masks that it always has. Only its
layers are shown another name, under which they find `_attend`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from attnsel.compat import stack, state
from attnsel.routing.switch import Switch

_NAME = "attnsel"
_TABLE, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_SETTING = "_attn_implementation_internal"  # the public setter also rewrites sub-configs
_KNOWN_OPTIONS = ("scaling", "dropout", "output_attentions")


class _LayerConfig:
    """The model's configuration, as one layer sees it."""

    def __init__(self, config: Any, eager: Callable[..., Any]) -> None:
        code = inspect.unwrap(eager).__code__
        # Such as a soft cap, or a head mask, which SDPA lacks.
        options = {*code.co_varnames, *(each for each in code.co_consts if isinstance(each, str))}
        vars(self).update(real=config, eager=eager, eager_options=options - {*_KNOWN_OPTIONS})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "real":  # as while it is being copied
            raise AttributeError(name)
        value = getattr(self.real, name)
        return _NAME if name == "_attn_implementation" and value == "eager" else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.real, name, value)


def _are_weights_wanted() -> bool:
    """Not every model hands `output_attentions` down, so its callers are asked."""
    for frame in stack.frames(sys._getframe(1)):
        if str(frame.f_globals.get("__name__")).startswith("transformers"):
            scopes: Any = (values := stack.locals_of(frame), values.get("kwargs"))
            if any(hasattr(x, "get") and x.get("output_attentions") is True for x in scopes):
                return True
    return False


def _with_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    mask = None if mask is None else mask[..., : key.shape[2]]
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    grouped = bool(query.shape[1] != key.shape[1])
    out = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scale, enable_gqa=grouped
    )
    return out.transpose(1, 2).contiguous()


def _attend(layer: Any, *args: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    config, mask = layer.config, args[3] if args[3:] else options.get("attention_mask")
    others = [name for name in options if name != "attention_mask" and options[name] is not None]
    needs_eager = (
        len(args) not in (3, 4)
        or [name for name in others if name in config.eager_options]
        or (mask is not None and not mask.is_floating_point())
        or options.get("output_attentions")
        or getattr(config, "output_attentions", False)
        or (not torch.compiler.is_dynamo_compiling() and _are_weights_wanted())
    )
    if needs_eager:
        return config.eager(layer, *args, **options)  # type: ignore[no-any-return]
    options["dropout"] = options.get("dropout", 0.0) if layer.training else 0.0
    return _with_sdpa(args[0], args[1], args[2], mask, **options), None


def _agrees_with_sdpa(layer: nn.Module, eager: Callable[..., Any]) -> bool:
    """Whether the model's eager function is plain attention, on logits that would meet a cap."""
    generator, groups = torch.Generator().manual_seed(0), getattr(layer, "num_key_value_groups", 1)
    query, key, value, bias = (
        3 * torch.randn(1, heads, 4, 4, generator=generator, device="cpu", dtype=torch.float32)
        for heads in (groups, 1, 1, 1)
    )
    with state.isolated(), state.RefusingToDraw():  # type: ignore[no-untyped-call]
        try:
            pairs = [
                (
                    eager(layer, query, key, value, mask, scaling=0.3, dropout=0.0)[0],
                    _with_sdpa(query, key, value, mask, scaling=0.3),
                )
                for mask in (None, bias)
            ]
            return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)
        except Exception:  # it needs more than plain attention does
            return False


def _namespace_of(layer: nn.Module) -> dict[str, Any] | None:
    """The globals of its forward, if that looks its attention function up on each call."""
    forward = inspect.unwrap(type(layer).forward)
    code = getattr(forward, "__code__", None)
    return forward.__globals__ if code and _TABLE in code.co_names else None


def _from_eager(layer: Any) -> Switch | None:
    config, namespace = vars(layer).get("config"), _namespace_of(layer)
    if namespace is None or getattr(config, "_attn_implementation", None) != "eager":
        return None
    eager = namespace.get(_EAGER)
    if eager is None or not _agrees_with_sdpa(layer, eager):
        return None
    namespace[_TABLE][_NAME] = _attend
    return Switch("config", config, _LayerConfig(config, eager))


def _from_another_kernel(model: Any, routed: set[nn.Module]) -> dict[nn.Module, Switch]:
    """flash-attn and flex attention have masks of their own, so the whole model is switched."""
    config = getattr(model, "config", None) if getattr(model, "_supports_sdpa", False) else None
    current = getattr(config, _SETTING, None)
    if current in (None, "sdpa", "eager") or getattr(config, "attn_logit_softcapping", None):
        return {}
    users = [each for each in model.modules() if vars(each).get("config") is config]
    layers = [each for each in users if type(each).__name__.endswith(("Attention", "Attention2"))]
    # In older models a layer's class fixes its kernel, whose mask would no longer be built.
    if not all(each in routed and _namespace_of(each) for each in layers):
        return {}
    return dict.fromkeys(layers, Switch(_SETTING, current, "sdpa", holder=config))


def switches_for(layers: list[nn.Module], modules: Iterable[nn.Module]) -> dict[nn.Module, Switch]:
    """For those of the routed `layers` that need one. `modules` are all that the model has."""
    found, routed = {each: switch for each in layers if (switch := _from_eager(each))}, set(layers)
    for model in modules:
        found |= _from_another_kernel(model, routed)
    return found
