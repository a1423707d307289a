"""The two ways in which an SDPA call is caught and handed to a layer's route.

Eager code is caught by a thread-local dispatch key, which costs other ops almost nothing.
Compiled code cannot see that key, and is caught by a TorchFunctionMode.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from attnsel.core import torch_private
from attnsel.core.inputs import Arguments
from attnsel.core.torch_private import unchecked
from attnsel.dispatch.run import native_sdpa
from attnsel.routing.opaque_op import attend
from attnsel.routing.route import Route

_MULTI_HEAD_ATTENTION = F.multi_head_attention_forward
_UNFLATTEN = torch.Tensor.unflatten


class _Thread(threading.local):
    route: Route | None = None


this_thread = _Thread()


def _catch(*args: Any, **kwargs: Any) -> torch.Tensor:
    arguments, route = Arguments(*args, **kwargs), this_thread.route
    with torch_private.not_catching_sdpa():
        query = arguments.query
        if route is None or (
            type(query) is not torch.Tensor and torch_private.is_being_traced(query)
        ):
            return native_sdpa(arguments)
        return route.run(arguments)


torch_private.register_sdpa_catcher(_catch)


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
        if (
            func is torch_private.SDPA
            or func is torch_private.ATEN_SDPA
            or func is torch_private.ATEN_SDPA_OVERLOAD
        ):
            return attend(self.route, "", *args, **kwargs)
        if func is _MULTI_HEAD_ATTENTION:
            outer = unchecked(torch_private.insert_mode, self)
            try:
                return torch_private.multi_head_attention_body(*args, **kwargs)
            finally:
                unchecked(torch_private.remove_mode, outer)
        if func is _UNFLATTEN:  # Dynamo cannot follow this method's super() call
            return args[0].unflatten(*args[1:], **kwargs)
        return func(*args, **kwargs)


class SlowPath(TorchFunctionMode):
    """With any mode on, nn.MultiheadAttention and its encoders leave their fused path for SDPA."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*args, **(kwargs or {}))


def excuse_layer() -> None:
    """The current layer's attention is in other hands for this pass: it is not plain SDPA's."""
    if not torch.compiler.is_compiling() and this_thread.route is not None:
        this_thread.route.excused = True


def is_inside_layer() -> bool:
    if torch_private.has_mode(LayerMode):
        return True
    return not torch.compiler.is_compiling() and torch_private.is_catching_sdpa()
