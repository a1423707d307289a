"""Giving a layer a same-name subclass whose attention methods are routed, and taking it away.

Unlike a hook, a processor or a forward set on the instance, a subclass survives offloading,
`set_attn_processor` and compiling, and is entered again by a checkpoint's recompute.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import types
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils import parametrize

from attnsel.core.errors import UsageError
from attnsel.routing.route import Route
from attnsel.routing.scope import Target, routed_method

_ROUTE, _BASE, _TARGETS = "_attnsel", "_attnsel_base", "_attnsel_targets"


def _add_method(routed: Any, name: str) -> None:
    target = getattr(routed, _TARGETS)[name] = Target(getattr(routed, _BASE), routed)
    type.__setattr__(routed, name, routed_method(target, name))


@functools.cache
def _metaclass(parent: Any) -> Any:
    class Routed(parent):  # type: ignore[misc]
        """A patch of `type(layer)` lands on the layer's own class, as it would without attnsel."""

        def __setattr__(cls, name: str, value: object) -> None:
            base = vars(cls).get(_BASE)
            if base is None or name in ("__abstractmethods__", "_abc_impl"):
                return super().__setattr__(name, value)  # type: ignore[no-any-return]
            target = vars(cls)[_TARGETS].get(name)
            if target is not None:  # the patch may call the method that it replaces
                target.owner = types.SimpleNamespace(**{name: getattr(base, name)})
                target.routed = None
            setattr(base, name, value)
            if target is not None:
                _add_method(cls, name)

        def __delattr__(cls, name: str) -> None:
            base = vars(cls).get(_BASE)
            if base is None:
                super().__delattr__(name)
            else:
                delattr(base, name)

    return Routed


def _without_route(state: Any) -> Any:
    route = state.get(_ROUTE) if isinstance(state, dict) else None
    if route is None:
        return state
    state = {name: value for name, value in state.items() if name != _ROUTE}
    return state if route.switch is None else route.switch.undone_in(state)


def _refuse_script(_: nn.Module) -> NoReturn:
    raise UsageError("TorchScript cannot hold a backend. Call attnsel.reset_backend(model) first.")


@functools.lru_cache(maxsize=1024)  # identical blocks must share a class to share compiled code
def _subclass(base: Any) -> Any:
    def reduce_without_route(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A pickled model must load where attnsel is not installed."""
        build, arguments, state, *rest = base.__reduce_ex__(self, max(protocol, 2))
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            build, arguments = copyreg._reconstructor, (base, object, None)  # type: ignore[attr-defined]
        return build, arguments, _without_route(state), *rest

    def copy_with_route(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        if hasattr(base, "__deepcopy__"):
            return base.__deepcopy__(self, memo)  # type: ignore[no-any-return]
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(base.__getstate__(self), memo))
        if (route := route_of(clone)) and route.wrapper:
            route.wrapper.serve(clone)
        return clone

    def set_attribute(self: nn.Module, name: str, value: object) -> None:
        """A forward on the instance may go round ours. Only then is __call__ worth its cost."""
        if name == "forward":
            routed_class(self, ["__call__"])
        base.__setattr__(self, name, value)

    namespace = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__setattr__": set_attribute,
        "__reduce_ex__": reduce_without_route,
        "__deepcopy__": copy_with_route,
        "__prepare_scriptable__": _refuse_script,
        _ROUTE: None,
        _BASE: base,
        _TARGETS: {},
    }
    return _metaclass(type(base))(base.__name__, (base,), namespace)  # type: ignore[arg-type]


def _own_class(module: nn.Module) -> Any:
    return parametrize.type_before_parametrizations(module)


def _set_class(module: nn.Module, kind: Any) -> None:
    """torch's class for a parametrized module stays on top, where torch expects it."""
    current = type(module)
    if parametrize.is_parametrized(module):
        kind = type(kind)(current.__name__, (kind,), dict(vars(current)))
    module.__class__ = kind


def route_of(module: nn.Module) -> Route | None:
    return vars(module).get(_ROUTE)


def routed_class(module: nn.Module, methods: Iterable[str]) -> Any:
    """The class to give the module. No instance changes yet."""
    own = _own_class(module)
    ours = next((each for each in own.__mro__ if _BASE in vars(each)), None)
    routed = ours or _subclass(own)
    for name in methods:
        if name not in getattr(routed, _TARGETS) and hasattr(getattr(routed, _BASE), name):
            _add_method(routed, name)
    return own if ours else routed


def attach(module: nn.Module, name: str, routed: Any) -> Route:
    if _own_class(module) is not routed:
        _set_class(module, routed)
    route = vars(module)[_ROUTE] = route_of(module) or Route(module, name)
    return route


def detach(module: nn.Module) -> None:
    route = vars(module).pop(_ROUTE, None)
    if route is not None and route.switch is not None:
        route.switch.undo(module)
    if route is not None and route.wrapper is not None:
        route.wrapper.release(module)
    if _BASE in vars(_own_class(module)):  # otherwise FSDP2 has subclassed ours, which is left idle
        _set_class(module, getattr(module, _BASE))
