"""Turning interception on while one of a layer's methods runs."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from attnsel.compat import intercept
from attnsel.compat.intercept import KEY, function_modes, is_compiling_frames, set_key, unchecked
from attnsel.routing.idle import note_idle_pass
from attnsel.routing.intercept import calls_so_far, this_thread
from attnsel.routing.mode import LayerMode
from attnsel.routing.route import Route


class Target:
    """The class in which a routed method finds the real one, anew on each call."""

    def __init__(self, owner: Any, routed: type) -> None:
        self.owner = owner
        self.routed: type | None = routed
        """The subclass that holds the routed method, until a patch replaces that."""

    def bound(self, layer: nn.Module, name: str) -> Any:
        """For Dynamo, which finds no method in an `allow_in_graph` class, such as diffusers'."""
        if self.routed is not None and isinstance(layer, self.routed):
            return getattr(super(self.routed, layer), name)
        return functools.partial(getattr(self.owner, name), layer)


def _call_beside_modes(route: Route, inner: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    """An outer layer's mode gives way. With one on, nn.MultiheadAttention takes SDPA's path."""
    if not route.is_fused and not intercept.has_mode(LayerMode):
        return inner(layer, *args, **kwargs)
    outer_mode = intercept.insert_mode(LayerMode(route))
    try:
        return inner(layer, *args, **kwargs)
    finally:
        intercept.remove_mode(outer_mode)


def routed_method(target: Target, name: str) -> Any:
    """The method `name` of the target, with its SDPA calls sent to the instance's route."""
    is_call, is_forward, class_name = name == "__call__", name == "forward", target.owner.__name__
    is_stock_call = is_call and target.owner.__call__ is nn.Module.__call__

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner, route = getattr(target.owner, name), getattr(self, "_attnsel", None)
        # An offload hook may still hold this method after a reset.
        if route is None or (is_stock_call and "forward" not in self.__dict__):
            return inner(self, *args, **kwargs)
        # After a graph break this frame runs eagerly, yet the frames below it are compiled.
        if (
            is_dynamo_compiling()
            or route.has_compiled_parts
            or is_compiling_frames()
            or (is_call and intercept.is_compiled_in_place(self))
        ):
            outer_mode = unchecked(intercept.insert_mode, LayerMode(route))
            calls_before = calls_so_far()
            try:
                result = target.bound(self, name)(*args, **kwargs)
            finally:
                unchecked(intercept.remove_mode, outer_mode)
            if is_forward and calls_so_far() == calls_before:
                unchecked(note_idle_pass, route, class_name)
            return result
        if route.switch is not None and (is_call or is_forward):
            route.switch.undo_unless_exact(self, args, kwargs)
        outer, this_thread.route, calls_before = this_thread.route, route, this_thread.calls
        set_key(KEY, True)
        try:
            if route.is_fused or function_modes():
                result = _call_beside_modes(route, inner, self, args, kwargs)
            else:
                result = inner(self, *args, **kwargs)
        finally:
            this_thread.route = outer
            set_key(KEY, outer is not None)
        # diffusers' hooks skip a layer's forward on purpose, to reuse an earlier result.
        is_whole_pass = is_forward or (is_call and "_diffusers_hook" not in self.__dict__)
        if is_whole_pass and this_thread.calls == calls_before:
            note_idle_pass(route, class_name)
        return result

    unique = intercept.renamed_copy(method, f"{class_name}_{name}")
    return functools.wraps(getattr(target.owner, name))(unique)
