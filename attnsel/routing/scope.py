"""Catching the SDPA calls that are made while one of a layer's methods runs.

Eager code is caught by a thread-local dispatch key, which costs other ops almost nothing.
Compiled code cannot see that key, and is caught by a TorchFunctionMode.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from attnsel.core import torch_private
from attnsel.core.inputs import Arguments
from attnsel.core.torch_private import frame_compiler, unchecked
from attnsel.dispatch.run import native_sdpa
from attnsel.routing.opaque_op import attend
from attnsel.routing.route import Route

_MULTI_HEAD_ATTENTION = F.multi_head_attention_forward
_UNFLATTEN = torch.Tensor.unflatten


class _Thread(threading.local):
    route: Route | None = None


_thread = _Thread()


def _catch(*args: Any, **kwargs: Any) -> torch.Tensor:
    arguments, route = Arguments(*args, **kwargs), _thread.route
    with torch_private.not_catching_sdpa():
        query = arguments.query
        if route is None or (
            type(query) is not torch.Tensor and torch_private.is_being_traced(query)
        ):
            return native_sdpa(arguments)
        return route.run(arguments)


torch_private.register_sdpa_catcher(_catch)


class LayerMode(TorchFunctionMode):
    def __init__(self, token: torch.Tensor) -> None:
        self.token = token

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch_private.SDPA
            or func is torch_private.ATEN_SDPA
            or func is torch_private.ATEN_SDPA_OVERLOAD
        ):
            return attend(self.token, "", *args, **kwargs)
        if func is _MULTI_HEAD_ATTENTION:
            outer = unchecked(torch_private.push_mode, self)
            try:
                return torch_private.multi_head_attention_body(*args, **kwargs)
            finally:
                unchecked(torch_private.pop_mode, outer)
        if func is _UNFLATTEN:  # Dynamo cannot follow this method's super() call
            return args[0].unflatten(*args[1:], **kwargs)
        return func(*args, **kwargs)


class _SlowPath(TorchFunctionMode):
    """With any mode on, nn.MultiheadAttention and its encoders leave their fused path for SDPA."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*args, **(kwargs or {}))


FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def is_inside_layer() -> bool:
    if torch_private.top_mode_is(LayerMode):
        return True
    return not torch.compiler.is_compiling() and torch_private.is_catching_sdpa()


def _run_eagerly(route: Route, is_forward: bool, run: Callable[[], Any]) -> Any:
    outer, _thread.route = _thread.route, route
    record = route.record
    calls = record.total
    try:
        with torch_private.catching_sdpa():
            if isinstance(route.module(), FUSED_LAYERS):
                with _SlowPath():
                    result = run()
            else:
                result = run()
    finally:
        _thread.route = outer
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
            or frame_compiler()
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
