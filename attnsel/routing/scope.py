"""Switching a catcher on while one of a layer's methods runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from attnsel.core import torch_private
from attnsel.core.torch_private import (
    catching_sdpa,
    is_bare_sampling_call,
    is_compiling_frames,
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


def _may_lull(route: Route, layer: Any) -> bool:
    kind = type(layer)
    base = vars(kind).get("_attnsel_base")  # None if someone has subclassed ours
    called_plainly = base is not None and base.__call__ is nn.Module.__call__
    watched = route.observer is not None or torch_private.is_catching_everywhere()
    return called_plainly and not route.is_fused and not watched


def _run_forward(route: Route, inner: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    record = route.record
    before, route.lull, route.ordinary_calls, route.excused = record.total, None, 0, False
    result = _run_catching(route, inner, layer, args, kwargs)
    calls, choice = record.total - before, route.ordinary_choice
    if route.excused or route.policy is None:
        return result
    if not calls and route.expects_calls and not torch_private.function_modes():
        route.note_bypass()  # unless a mode, such as diffusers' skip of the scores, took the call
    elif choice and 0 < calls == route.ordinary_calls and _may_lull(route, layer):
        route.lull = Lull(circumstances(layer, args, kwargs), choice, calls)
    return result


def scoped(inner: Callable[..., Any], owner: type, name: str, has_compiled_parts: bool) -> Any:
    """`inner`, a method of `owner`, with its SDPA calls sent to the instance's route."""
    is_call, run_eagerly = name == "__call__", _run_forward if name == "forward" else _run_catching
    forward = owner.forward  # type: ignore[attr-defined]

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = getattr(self, "_attnsel", None)
        if route is None:  # an offload hook may still hold this method after a reset
            return inner(self, *args, **kwargs)
        # After a graph break this frame runs eagerly, yet the frames below it are compiled.
        compiling = is_compiling() or has_compiled_parts or is_compiling_frames()
        if is_call and "forward" not in self.__dict__:  # one set there may hold the original
            lull = None if compiling or this_thread.route else route.lull
            if not (
                lull
                and lull.passes > 0
                and is_bare_sampling_call(self)
                and lull.circumstances == circumstances(self, args, kwargs)
            ):
                return inner(self, *args, **kwargs)
            lull.passes -= 1
            record = route.record
            before, result = record.total, forward(self, *args, **kwargs)
            if record.total == before:  # else one of its own routed methods has counted them
                record.add(lull.choice, lull.calls)
            return result
        if not (
            compiling
            or (is_call and torch_private.is_compiled_in_place(self))
            or torch_private.has_mode(LayerMode)
        ):
            return run_eagerly(route, inner, self, args, kwargs)
        outer = unchecked(torch_private.insert_mode, LayerMode(route))
        try:
            return inner(self, *args, **kwargs)
        finally:
            unchecked(torch_private.remove_mode, outer)

    return functools.wraps(inner)(torch_private.renamed_copy(method, f"{owner.__name__}_{name}"))
