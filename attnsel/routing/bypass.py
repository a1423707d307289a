"""Watching a model's first pass for attention that goes past attnsel.

A hook on the model sets a profile function for that one pass. It sees SDPA calls in layers that
discovery missed, and direct calls of attention packages, and changes neither.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from attnsel.compat import intercept, ops, stack, state
from attnsel.compat.intercept import is_compiling_frames
from attnsel.dispatch.record import Record
from attnsel.routing import discovery, packages
from attnsel.routing.intercept import this_thread
from attnsel.routing.mode import is_inside_layer
from attnsel.routing.subclass import route_of

_records: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()
# For each model that awaits its first pass: its name, and the layers that were routed.
_watched = weakref.WeakKeyDictionary[nn.Module, tuple[str, weakref.WeakSet[nn.Module]]]()
_found_clean: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_MISSED = "calls SDPA in a way that set_backend could not see"


def _caller_among(
    modules: Container[nn.Module], frame: types.FrameType | None
) -> tuple[nn.Module, str] | None:
    """The innermost of `modules` on the stack, and its method."""
    for each in stack.frames(frame):
        is_method = each.f_code.co_varnames[:1] == ("self",)
        # Python writes the locals of the frame that it is profiling back to it.
        module = each.f_locals.get("self") if is_method and each is frame else stack.self_of(each)
        if isinstance(module, nn.Module) and module in modules:
            return module, each.f_code.co_name
    return None


class _Pass:
    """One call of a model, which ends when `frame` returns."""

    def __init__(self, model: nn.Module, frame: types.FrameType) -> None:
        self._model, self._frame = model, frame
        # A layer that was routed, and has been reset since, is unrouted on purpose.
        prefix, self._routed = _watched.pop(model)
        self._names = {each: name for name, each in model.named_modules(prefix=prefix)}
        self._warned: set[str] = set()

    def _note(self, frame: types.FrameType | None, package: str = "", function: str = "") -> None:
        """Of a call to a package's function, or else to SDPA."""
        found = None if intercept.is_interception_suspended() else _caller_among(self._names, frame)
        if found is None or (not function and found[0] in self._routed and not route_of(found[0])):
            return
        module, method = found
        route, name = route_of(module), intercept.plain_name(self._names[module])
        record = route.record if route else _records.setdefault(module, Record(self._warned))
        name = name or type(module).__name__
        _found_clean.discard(self._model)
        if function:
            packages.note_direct_call(record, name, package, function)
        else:
            discovery.missed.setdefault(discovery.own_class(module), set()).add(method)
            record.note_not_routed(name, _MISSED, "Call set_backend again, which now includes it.")

    def on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        # Compiling makes millions of calls, and compiled code makes none that could be seen.
        if is_compiling_frames() or (event == "return" and frame is self._frame):
            sys.setprofile(None)
        elif event == "c_call":
            if argument is ops.SDPA and this_thread.route is None and not is_inside_layer():
                self._note(frame)
        elif event == "call" and frame.f_code.co_name.startswith(packages.FUNCTIONS):
            caller = frame.f_back
            modules = [each.f_globals.get("__name__") if each else "" for each in (frame, caller)]
            if packages.is_package(modules[0]) and not packages.is_package(modules[1]):
                self._note(caller, str(modules[0]), frame.f_code.co_name)


intercept.never_compile(_Pass.on_event.__code__)


class _Hook:
    """A forward pre-hook that runs once. A copy or a pickle of the model gets an idle one."""

    def __call__(self, model: nn.Module, args: object) -> None:
        if torch.compiler.is_dynamo_compiling() or is_compiling_frames():
            return
        if model in _watched and sys.getprofile() is None and not state.dispatch_modes():
            intercept.pre_hooks_of(model).pop(_HOOK_KEY, None)
            _found_clean.add(model)
            sys.setprofile(_Pass(model, sys._getframe(1)).on_event)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # {}.get(model, args) returns args


intercept.never_compile(_Hook.__call__.__code__)
# Dynamo guards on a hook and on its key, and would compile again for each new one.
_HOOK, _HOOK_KEY = _Hook(), -1


def _entry_points(model: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
    """The model, or for a container that cannot be called, the modules in it."""
    if isinstance(model, intercept.CompiledModule):
        return
    if type(model).forward is not nn.Module.forward:
        yield model, prefix
        return
    for name, child in model.named_children():
        yield from _entry_points(child, f"{prefix}.{name}".lstrip("."))


def forget(module: nn.Module) -> None:
    _records.pop(module, None)
    _watched.pop(module, None)
    intercept.pre_hooks_of(module).pop(_HOOK_KEY, None)


def watch_next_pass(parts: dict[str, nn.Module], again: bool) -> None:
    """Without `again`, a model is not watched if an earlier pass showed nothing."""
    for prefix, part in parts.items():
        for module in part.modules():
            forget(module)
        for model, name in _entry_points(part, prefix):
            if again or model not in _found_clean:
                _watched[model] = name, weakref.WeakSet(filter(route_of, model.modules()))
                intercept.pre_hooks_of(model)[_HOOK_KEY] = _HOOK


def record_of(module: nn.Module) -> Record | None:
    """Of a module that has no route."""
    return _records.get(module)
