"""Switching a catcher on while one of a layer's methods runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from attnsel.core import torch_private
from attnsel.core.torch_private import (
    catching_sdpa,
    is_compiling_frames,
    may_be_in_region,
    unchecked,
)
from attnsel.routing.catchers import LayerMode, SlowPath, this_thread
from attnsel.routing.lull import Lull, circumstances
from attnsel.routing.route import Route


def _run_catching(route: Route, inner: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    outer, this_thread.route = this_thread.route, route
    try:
        with catching_sdpa():
            if route.is_fused:
                with SlowPath():
                    return inner(layer, *args, **kwargs)
            return inner(layer, *args, **kwargs)
    finally:
        this_thread.route = outer


def _run_forward(route: Route, inner: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    record, lull = route.record, route.lull
    before = record.total
    # In a checkpoint, or inside another routed layer, a call that is let go would go astray.
    may_let_go = this_thread.route is None and not may_be_in_region()
    if (
        lull is not None
        and may_let_go
        and lull.passes
        and lull.circumstances == circumstances(route.policy, layer, args, kwargs)
    ):
        result = inner(layer, *args, **kwargs)
        lull.passes -= 1
        if record.total == before:  # else one of its own routed methods has counted them
            record.add(lull.choice, lull.calls)
        return result

    route.lull, route.ordinary_calls = None, 0
    result = _run_catching(route, inner, layer, args, kwargs)
    calls, choice = record.total - before, route.ordinary_choice
    if not calls and route.expects_calls and route.policy is not None:
        route.note_bypass()
    elif choice and 0 < calls == route.ordinary_calls and may_let_go and not route.is_fused:
        route.lull = Lull(circumstances(route.policy, layer, args, kwargs), choice, calls)
    return result


def scoped(inner: Callable[..., Any], owner: type, name: str, has_compiled_parts: bool) -> Any:
    """`inner`, a method of `owner`, with its SDPA calls sent to the instance's route."""
    is_call, run_eagerly = name == "__call__", _run_forward if name == "forward" else _run_catching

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
            return run_eagerly(route, inner, self, args, kwargs)
        outer = unchecked(torch_private.push_mode, LayerMode(route.token))
        try:
            return inner(self, *args, **kwargs)
        finally:
            unchecked(torch_private.pop_mode, outer)

    return functools.wraps(inner)(torch_private.renamed_copy(method, f"{owner.__name__}_{name}"))
