"""A checkpoint's own choice of attention for each layer, in its `comfy_attention` modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from attnsel.planning.policy import with_names
from attnsel.planning.rules import Rule
from attnsel.routing.subclass import route_of

_SPARSE = "comfy_kitchen_sol"


def holders(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "comfy_attention")]


def follow(layers: list[Any], rules: tuple[Rule, ...]) -> Iterator[str]:
    """Apply the recipe to those `holders` that no rule names, and say what that changed."""
    changes = Counter[str]()
    has_recipe = any(each.comfy_attention.config is not None for each in layers)
    for layer in layers if has_recipe else ():
        route, entry = route_of(layer), layer.comfy_attention
        if route is None or route.policy is None or any(x.matches(route.name) for x in rules):
            continue
        # Our dense 8-bit kernels can stand in for the recipe's, but not for its sparse one.
        slower = ("auto", "fast") if entry.method == _SPARSE else ("auto",)
        if entry.function is not None and ",".join(route.policy.names) in slower:
            route.is_left_to_program, route.expects_calls = True, False
            changes[f"ComfyUI's {entry.method}"] += 1
        elif entry.config is None and route.policy.may_be_lossy:
            route.set_policy(with_names(route.policy, ("auto",)))
            changes["auto, which is exact"] += 1
    for kernel, count in changes.items():
        yield f"Layers that the checkpoint's recipe puts on {kernel}: {count}"
