"""Giving a layer a same-name subclass whose attention methods are routed, and taking it away.

Unlike a hook, a processor or a forward set on the instance, a subclass survives offloading,
`set_attn_processor` and compiling, and is entered again by a checkpoint's recompute.
"""

from __future__ import annotations

import copy
import copyreg
import functools
from typing import Any

from torch import nn

from attnsel.routing import context_parallel
from attnsel.routing.discovery import Layer
from attnsel.routing.route import Route
from attnsel.routing.scope import scoped

_ROUTE, _BASE = "_attnsel", "_attnsel_base"


@functools.cache  # identical blocks must share a class to share compiled code
def _subclass(base: Any, methods: tuple[str, ...], has_compiled_parts: bool) -> Any:
    def reduce_without_route(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A pickled model must load where attnsel is not installed."""
        build, arguments, state, *rest = base.__reduce_ex__(self, max(protocol, 2))
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            build, arguments = copyreg._reconstructor, (base, object, None)  # type: ignore[attr-defined]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != _ROUTE}
        return build, arguments, state, *rest

    def copy_with_route(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        context_parallel.serve(clone)
        return clone

    namespace = {
        name: scoped(getattr(base, name), base, name, has_compiled_parts) for name in methods
    }
    namespace |= {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce_without_route,
        "__deepcopy__": getattr(base, "__deepcopy__", copy_with_route),
        _ROUTE: None,
        _BASE: base,
    }
    return type(base)(base.__name__, (base,), namespace)


def route_of(module: nn.Module) -> Route | None:
    return vars(module).get(_ROUTE)


def routed_class(layer: Layer) -> Any:
    current: type = type(layer.module)
    if hasattr(current, _BASE):
        return current
    return _subclass(current, layer.methods, layer.has_compiled_parts)


def attach(layer: Layer, routed: Any) -> Route:
    layer.module.__class__ = routed
    context_parallel.serve(layer.module)
    route = vars(layer.module)[_ROUTE] = route_of(layer.module) or Route(layer.module, layer.name)
    return route


def detach(module: nn.Module) -> None:
    vars(module).pop(_ROUTE, None)
    context_parallel.release(module)
    if _BASE in vars(type(module)):  # otherwise FSDP2 has subclassed ours, which is left idle
        module.__class__ = getattr(module, _BASE)
