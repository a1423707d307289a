"""Routing every SDPA call of this process, for `attnsel run`."""

from __future__ import annotations

import re
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from attnsel.compat import checkpoint, intercept, ops, stack
from attnsel.core.call import Call
from attnsel.core.errors import UsageError
from attnsel.core.respelling import COMMAND_LINE
from attnsel.dispatch.context import context_of
from attnsel.dispatch.gain import gain_of
from attnsel.dispatch.record import Record
from attnsel.dispatch.report import Report
from attnsel.dispatch.run import attend
from attnsel.dispatch.trainable import Trainable
from attnsel.planning import rules
from attnsel.planning.autotune import cache
from attnsel.planning.policy import BackendChoice, requested_policy, with_names
from attnsel.routing import compiled, entry, packages
from attnsel.routing.route import Route

_NO_MODULE, _COMPILED = "(outside any module)", "(compiled code)"
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_SOFTMAXES_WATCHED = 5000  # many passes of any model
_PASSES_TO_JUDGE = 3
_uncompiled_sdpa = torch.compiler.disable(lambda *args, **kwargs: ops.SDPA(*args, **kwargs))


def _callers() -> Iterator[nn.Module | None]:
    """The modules on the stack, innermost first, with None for each frame of a checkpoint."""
    for frame in stack.frames(sys._getframe(2)):
        source = frame.f_globals.get("__name__")
        if source == "torch.autograd.graph":
            return  # beyond this is whoever called backward
        if source == "torch.utils.checkpoint":
            yield None
        elif isinstance(caller := stack.self_of(frame), nn.Module):
            yield caller


def _is_torchs(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.nn.")


def _traced(*args: Any, **kwargs: Any) -> torch.Tensor:
    """What Dynamo traces in the place of SDPA."""
    tensors, options = compiled.arguments_of(*args, **kwargs)
    if compiled.can_take(tensors):
        return compiled.attend(None, "", tensors, options)
    return _uncompiled_sdpa(*args, **kwargs)  # type: ignore[no-any-return]


def _refuse_rules(*_: object) -> NoReturn:
    raise UsageError(
        f"{rules.VARIABLE} cannot reach compiled code under `attnsel run`, where layers "
        "have no names. Call attnsel.set_backend(model) in the script instead."
    )


class WholeProcess:
    """A layer is the innermost module on the stack, and is named within the outermost."""

    def __init__(
        self, backend: BackendChoice, after_call: Callable[[], None], **options: Any
    ) -> None:
        self._after_call = after_call
        self._policy = requested_policy(backend, **options)
        self._rules = rules.requested_rules(None)
        self._trainables = weakref.WeakKeyDictionary[nn.Module, Trainable]()
        self._routes: weakref.WeakKeyDictionary[nn.Module, Route] = weakref.WeakKeyDictionary()
        self._checkpointed = weakref.WeakKeyDictionary[object, Route]()
        self._records: dict[str, Record] = {}
        self._warned: set[str] = set()
        self._softmaxes = 0
        self._matched: set[rules.Rule] = set()
        self._no_module, self._compiled = nn.Module(), nn.Module()
        self._add_route(self._no_module, _NO_MODULE)
        # Compiled code has no model to look at, so gradients that are on mean training.
        self._compiled.weight = nn.Parameter(torch.empty(0, device="cpu"))
        self._add_route(self._compiled, _COMPILED).trainable = Trainable([self._compiled])

    def __str__(self) -> str:
        return ",".join(self._policy.names)

    def _add_route(self, module: nn.Module, name: str, *spellings: str) -> Route:
        route = self._routes[module] = Route(module, name)
        matching = [rule for rule in self._rules if rule.matches(name, *spellings)]
        self._matched.update(matching)
        route.set_policy(with_names(self._policy, matching[0].names) if matching else self._policy)
        route.is_routed_from_the_start, route.respelling = True, COMMAND_LINE
        route.after_call = self._after_call
        route.record = self._records.setdefault(name, Record(self._warned))
        return route

    def _route_of(self, layer: nn.Module, outer: Iterable[nn.Module | None]) -> Route:
        layer = self._compiled if isinstance(layer, torch.fx.GraphModule) else layer
        if layer in self._routes:
            return self._routes[layer]
        for root in reversed([layer, *(each for each in outer if each is not None)]):
            path = next((name for name, each in root.named_modules() if each is layer), None)
            if path is not None:
                break
        path = intercept.plain_name(path or "")
        route = self._add_route(layer, f"{type(root).__name__}.{path}".rstrip("."), path)
        route.trainable = self._trainables.setdefault(root, Trainable([root]))
        return route

    def _route(self) -> Route:
        callers = _callers()
        first = next(callers, self._no_module)
        if first is not None:
            return self._route_of(first, callers)
        # A checkpointed function, whose recompute will have no module on its stack.
        layer = next((each for each in callers if each is not None), self._no_module)
        route, around = self._route_of(layer, callers), checkpoint.enclosing()
        if around and around[0].identity is not None:
            return self._checkpointed.setdefault(around[0].identity, route)
        return route

    def _intercepted(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        (tensors, options), route = compiled.arguments_of(*args, **kwargs), self._route()
        call = Call(*tensors)
        return attend(context_of(call, options, route, route.policy), call, options).out

    def _note_package(self, module: str, function: str) -> None:
        route = self._route()
        packages.note_direct_call(route.record, route.name, module, function, COMMAND_LINE)

    def _note_softmax(self, scores: torch.Tensor) -> None:
        """Attention that is written by hand has no other mark."""
        self._softmaxes += 1
        if self._softmaxes > _SOFTMAXES_WATCHED or scores.dim() < 3:
            return
        caller = next(each for each in stack.frames(sys._getframe(2)) if not _is_torchs(each))
        layer = next(filter(None, _callers()), self._no_module)
        if _ATTENTION.search(f"{type(layer).__name__} {caller.f_code.co_name}"):
            route, fix = self._route(), "Choose SDPA in the program's attention setting."
            route.record.note_not_routed(route.name, "computes attention by hand", fix)
            self._after_call()

    def start(self) -> None:
        torch.backends.mha.set_fastpath_enabled(False)  # that path never calls SDPA
        compiled.route_of_no_layer = self._routes[self._compiled]
        if self._rules:
            compiled.route_of_no_layer.observer = _refuse_rules
        entry.route_of_no_layer = self._route
        intercept.intercept_everywhere(self._intercepted, _traced)
        intercept.watch_softmax(self._note_softmax)
        packages.watch_imports(self._note_package)

    def stop(self) -> None:
        """The process is about to end on a signal, which is no fault of a kernel being measured."""
        cache.forget_attempts()

    def summary(self) -> str:
        """The report, or nothing if no attention was seen."""
        self._routes[self._compiled].updated_record()
        records = {
            name: record
            for name, record in self._records.items()
            if record.calls or record.not_routed
        }
        if not records:
            return ""
        unmatched = (rule.unmatched(records) for rule in self._rules if rule not in self._matched)
        return "\n".join(map(str, [Report(records), *unmatched]))

    def verdicts(self, skip: Container[str]) -> Iterator[tuple[str, str]]:
        """What each model has gained, once it has made a few passes."""
        models = defaultdict(list)
        for name, record in self._records.items():
            models[name.partition(".")[0]].append(record)
        for model in (each for each in models if each not in skip):
            if (found := gain_of(models[model])).passes >= _PASSES_TO_JUDGE:
                yield model, str(found)
