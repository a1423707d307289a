"""Turning interception on while one of a layer's methods runs."""

from __future__ import annotations

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling

from attnsel.compat import intercept
from attnsel.compat.intercept import KEY, function_modes, is_compiling_frames, set_key, unchecked
from attnsel.routing.intercept import this_thread
from attnsel.routing.mode import LayerMode
from attnsel.routing.route import Route


class Target:
    """The class in which a routed method finds the real one, anew on each call."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


def _note_idle_pass(route: Route) -> None:
    # Another mode, such as diffusers' skip of the scores, may have taken the call.
    has_other_mode = function_modes() > intercept.has_mode(LayerMode)
    if route.expects_calls and route.policy is not None and not has_other_mode:
        route.note_no_call()
    this_thread.calls += 1  # so that the layers around it say nothing more


def routed_method(target: Target, name: str) -> Any:
    """The method `name` of the target, with its SDPA calls sent to the instance's route."""
    is_call, is_forward = name == "__call__", name == "forward"

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner, route = getattr(target.owner, name), getattr(self, "_attnsel", None)
        # An offload hook may still hold this method after a reset. __call__ is routed only for
        # the sake of a forward that was set on the instance, which may hold the original.
        if route is None or (is_call and "forward" not in self.__dict__):
            return inner(self, *args, **kwargs)
        # After a graph break this frame runs eagerly, yet the frames below it are compiled.
        compiling = is_dynamo_compiling() or route.has_compiled_parts or is_compiling_frames()
        if is_call and intercept.is_compiled_in_place(self):
            compiling = True
        if not compiling and route.switch is not None and (is_call or is_forward):
            route.switch.undo_unless_exact(self, args, kwargs)
        # With any mode on, nn.MultiheadAttention and its encoders leave their fused path for SDPA.
        if compiling or route.is_fused or (function_modes() and intercept.has_mode(LayerMode)):
            counts = is_forward and not compiling
            calls_before = this_thread.calls if counts else 0
            outer_mode = unchecked(intercept.insert_mode, LayerMode(route))
            try:
                result = inner(self, *args, **kwargs)
            finally:
                unchecked(intercept.remove_mode, outer_mode)
        else:
            # diffusers' hooks skip a layer's forward on purpose, to reuse an earlier result.
            counts = is_forward or (is_call and "_diffusers_hook" not in self.__dict__)
            calls_before = this_thread.calls
            outer, this_thread.route = this_thread.route, route
            set_key(KEY, True)
            try:
                result = inner(self, *args, **kwargs)
            finally:
                this_thread.route = outer
                set_key(KEY, outer is not None)
        if counts and this_thread.calls == calls_before:
            _note_idle_pass(route)
        return result

    unique = intercept.renamed_copy(method, f"{target.owner.__name__}_{name}")
    return functools.wraps(getattr(target.owner, name))(unique)
