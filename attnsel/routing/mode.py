"""Intercepting SDPA in compiled code, which cannot see the dispatch key, through a mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from attnsel.compat import intercept, ops
from attnsel.compat.intercept import unchecked
from attnsel.routing import compiled
from attnsel.routing.intercept import count_traced_call, this_thread
from attnsel.routing.route import Route

_MULTI_HEAD_ATTENTION = F.multi_head_attention_forward
_UNFLATTEN = torch.Tensor.unflatten


@torch.compiler.disable
def _run_eagerly(route: Route, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Code that is not compiled takes the eager way, as its recompute will."""
    outer, this_thread.route = this_thread.route, route
    intercept.set_key(intercept.KEY, True)
    try:
        return function(*args, **kwargs)
    finally:
        this_thread.route = outer
        intercept.set_key(intercept.KEY, outer is not None)


def _note_left_to_torch(route: Route) -> None:
    route.record.left_to_torch_when_compiled = True
    count_traced_call()


def _sdpa(route: Route, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _run_eagerly(route, function, args, kwargs)
    tensors, options = compiled.arguments_of(*args, **kwargs)
    if compiled.can_take(tensors):
        return compiled.attend(route, "", tensors, options)
    if not route.starts_with_torch:
        return _run_eagerly(route, function, args, kwargs)  # this breaks the graph
    unchecked(_note_left_to_torch, route)
    return function(*args, **kwargs)


class LayerMode(TorchFunctionMode):
    def __init__(self, route: Route) -> None:
        self.route = route

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is ops.SDPA or func is ops.ATEN_SDPA or func is ops.ATEN_SDPA_OVERLOAD:
            return _sdpa(self.route, func, args, kwargs)
        if func is _MULTI_HEAD_ATTENTION:
            outer = unchecked(intercept.insert_mode, self)
            try:
                return intercept.multi_head_attention_body(*args, **kwargs)
            finally:
                unchecked(intercept.remove_mode, outer)
        if func is _UNFLATTEN:  # Dynamo cannot follow this method's super() call
            return args[0].unflatten(*args[1:], **kwargs)
        return func(*args, **kwargs)


def current_route() -> Route | None:
    """Of the innermost routed layer that is running. Traceable."""
    if not torch.compiler.is_dynamo_compiling() and intercept.is_interception_suspended():
        return None
    if intercept.has_mode(LayerMode):
        return intercept.bottom_mode().route  # type: ignore[no-any-return]
    return None if torch.compiler.is_dynamo_compiling() else this_thread.route


def is_inside_layer() -> bool:
    if intercept.has_mode(LayerMode):
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    return this_thread.route is not None and not intercept.is_interception_suspended()
