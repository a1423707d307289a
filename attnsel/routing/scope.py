"""Switching a catcher on while one of a layer's methods runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from attnsel.core import torch_private
from attnsel.core.torch_private import is_compiling_frames, unchecked
from attnsel.routing.catchers import FUSED_LAYERS, LayerMode, SlowPath, this_thread
from attnsel.routing.route import Route


def _run_eagerly(route: Route, is_forward: bool, run: Callable[[], Any]) -> Any:
    outer, this_thread.route = this_thread.route, route
    record = route.record
    calls = record.total
    try:
        with torch_private.catching_sdpa():
            if isinstance(route.module(), FUSED_LAYERS):
                with SlowPath():
                    result = run()
            else:
                result = run()
    finally:
        this_thread.route = outer
    if is_forward and route.expects_calls and record.total == calls and route.policy is not None:
        route.note_bypass()
    return result


def scoped(inner: Callable[..., Any], owner: type, name: str, has_compiled_parts: bool) -> Any:
    """`inner`, a method of `owner`, with its SDPA calls sent to the instance's route."""
    is_call, is_forward = name == "__call__", name == "forward"

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = getattr(self, "_attnsel", None)
        # There is no route when an offload hook still holds this method after a reset.
        # __call__ matters only when a forward set on the instance may hold the original method.
        if route is None or (is_call and "forward" not in self.__dict__):
            return inner(self, *args, **kwargs)
        # After a graph break this frame runs eagerly, yet the frames below it are compiled.
        if not (
            torch.compiler.is_compiling()
            or has_compiled_parts
            or is_compiling_frames()
            or (is_call and torch_private.is_compiled_in_place(self))
            or torch_private.top_mode_is(LayerMode)
        ):
            return _run_eagerly(route, is_forward, lambda: inner(self, *args, **kwargs))
        outer = unchecked(torch_private.push_mode, LayerMode(route.token))
        try:
            return inner(self, *args, **kwargs)
        finally:
            unchecked(torch_private.pop_mode, outer)

    return functools.wraps(inner)(torch_private.renamed_copy(method, f"{owner.__name__}_{name}"))
