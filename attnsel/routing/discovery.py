"""Finding the modules whose code can reach SDPA, without running them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from attnsel.compat import intercept, ops
from attnsel.routing.route import FUSED_LAYERS

_ATTENTION_NAMES = {
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "dispatch_attention_fn",
    "ALL_ATTENTION_FUNCTIONS",
    "varlen_attention",
}
_SEARCH_DEPTH = 6
_METHODS = (types.FunctionType, staticmethod, classmethod)
_DATA = (types.NoneType, bool, int, float, str)
# These only configure attention, or wrap every module alike.
_IGNORED_BASES = (
    "torch.distributed",
    "diffusers.loaders",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
)


missed: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
"""The methods that were seen to call SDPA although no search had found them."""


class Layer(NamedTuple):
    name: str
    module: nn.Module
    methods: tuple[str, ...]
    has_compiled_parts: bool
    """It reaches SDPA through a function that the user compiled."""
    reaches_sdpa: bool = True
    """False if it is routed only so that all the instances of its class keep sharing one."""


def add_attention_names(names: Iterable[str]) -> None:
    """Code that uses one of these names reaches attnsel from now on."""
    if new := set(names) - _ATTENTION_NAMES:
        _ATTENTION_NAMES.update(new)
        _names_in.cache_clear()


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    names = frozenset(code.co_names)
    if "getattr" in names and "hasattr" not in names:  # hasattr only asks if torch has SDPA
        names |= _ATTENTION_NAMES.intersection(c for c in code.co_consts if isinstance(c, str))
    return names.union(*inner)


def _imported_by(function: types.FunctionType, names: frozenset[str]) -> Iterator[object]:
    """The modules that an import inside the function may name, if they are loaded."""
    package = function.__globals__.get("__package__") or ""
    for name in names:
        yield from (sys.modules.get(each) for each in (name, f"{package}.{name}"))


def _referenced_by(function: types.FunctionType) -> Iterator[object]:
    yield vars(function).get("__wrapped__")
    if str(function.__globals__.get("__name__")).startswith("torch."):
        return
    names = _names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    found += _imported_by(function, names)
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    yield from found
    for holder in found:  # helpers.attend(...), Helper.attend(...)
        if isinstance(holder, types.ModuleType | type) and not _is_torch(holder):
            yield from (vars(holder).get(name) for name in names)
        if holder is (ours := sys.modules["attnsel"]) and "attention" in names:
            yield ours.attention  # it is imported on first use


def _is_torch(holder: types.ModuleType | type) -> bool:
    name = holder.__module__ if isinstance(holder, type) else vars(holder).get("__name__")
    return str(name).partition(".")[0] == "torch"


def _next_steps(target: object) -> list[object]:
    if isinstance(target, types.FunctionType):
        return list(_referenced_by(target))
    if isinstance(target, functools.partial):
        return [target.func, *target.args, *target.keywords.values()]
    if isinstance(target, types.MethodType | staticmethod | classmethod):
        return [target.__func__]
    if isinstance(target, dict | list | tuple):
        values = target.values() if isinstance(target, dict) else target
        return [value for value in values if callable(value)]
    if isinstance(target, nn.Module | torch.Tensor | type | types.ModuleType):
        return []
    # A plain object, such as a processor, whose own methods may call one another.
    classes = [each for each in type(target).__mro__ if not _is_torch(each)]
    return [m for c in classes for m in vars(c).values() if isinstance(m, _METHODS)]


def _names_attention(target: object) -> bool:
    if target is ops.SDPA or target is F.multi_head_attention_forward:
        return True
    return isinstance(target, types.FunctionType) and bool(
        target.__name__ in _ATTENTION_NAMES or _names_in(target.__code__) & _ATTENTION_NAMES
    )


class _Search:
    """Follows references from code towards SDPA, and remembers the dead ends."""

    def __init__(self) -> None:
        self._dead_ends: dict[int, tuple[int, object]] = {}  # by id: the depth searched

    def path(self, target: object) -> list[object]:
        """The steps from `target` to SDPA; empty if there is no way."""
        visited: dict[int, tuple[int, object]] = {}

        def follow(step: object, depth: int) -> list[object]:
            searched = visited.get(id(step)) or self._dead_ends.get(id(step), (-1, None))
            if step is None or searched[0] >= depth:
                return []
            if _names_attention(step):
                return [step]
            visited[id(step)] = depth, step
            for following in _next_steps(step) if depth else ():
                if rest := follow(following, depth - 1):
                    return [step, *rest]
            return []

        found = follow(target, _SEARCH_DEPTH)
        if not found:  # after a success, a step may only have been cut short by a cycle
            self._dead_ends |= visited
        return found


def _reaching(paths: dict[str, list[object]]) -> tuple[set[str], bool]:
    """The names that have a path, and whether any path passes through compiled code."""
    compiled = any(intercept.is_compiled(step) for path in paths.values() for step in path)
    return {name for name, path in paths.items() if path}, compiled


class _Scan(NamedTuple):
    uses: dict[str, frozenset[str]]
    """The names that each method of a class uses."""
    used: frozenset[str]
    reaching: set[str]
    is_compiled: bool


def _scan_class(kind: type, search: _Search) -> _Scan:
    uses: dict[str, frozenset[str]] = {}
    paths: dict[str, list[object]] = {}
    for base in kind.__mro__:
        if base is nn.Module or "_attnsel_base" in vars(base):
            continue
        if base.__module__.startswith(_IGNORED_BASES):
            continue
        for name, method in vars(base).items():
            if isinstance(method, _METHODS) and (name == "__call__" or not name.startswith("__")):
                code = getattr(inspect.unwrap(method), "__code__", None)  # type: ignore[arg-type]
                uses[name] = uses.get(name, frozenset()) | (
                    _names_in(code) if code else frozenset()
                )
                paths[name] = paths.get(name, []) + search.path(method)
    reaching, is_compiled = _reaching(paths)
    reaching |= missed.get(kind, set())
    return _Scan(uses, frozenset({"forward"}).union(*uses.values()), reaching, is_compiled)


def own_class(module: nn.Module) -> type:
    """The module's class, whether or not it is routed."""
    kind: type = vars(type(module)).get("_attnsel_base", type(module))
    return kind


def _reaching_in(module: nn.Module, scan: _Scan, search: _Search) -> tuple[set[str], bool]:
    """Its methods and attributes that reach SDPA, and whether any does through compiled code."""
    held = vars(module)
    names = [name for name in held if name in scan.used and type(held[name]) not in _DATA]
    reaching, is_compiled = _reaching({name: search.path(held[name]) for name in names})
    if hasattr(module, "set_processor") or isinstance(module, FUSED_LAYERS):
        reaching.add("forward")  # a processor may be replaced by one that calls SDPA
    return reaching | scan.reaching, is_compiled or scan.is_compiled


def _layer(name: str, module: nn.Module, scan: _Scan, search: _Search) -> Layer:
    kind, (reaching, is_compiled) = own_class(module), _reaching_in(module, scan, search)
    # Every caller counts too: checkpoint(self._forward) comes back in below forward.
    while callers := {each for each, names in scan.uses.items() if names & reaching} - reaching:
        reaching |= callers
    methods = {n for n in reaching if inspect.isfunction(inspect.getattr_static(kind, n, None))}
    # A forward that was set on the instance may hold the original, and is reached by __call__.
    ordered = tuple(
        sorted(methods | {"forward"} | ({"__call__"} if "forward" in vars(module) else set()))
    )
    return Layer(name or kind.__name__, module, ordered, is_compiled, bool(reaching))


def find_layers(model: nn.Module, prefix: str = "") -> list[Layer]:
    """Nothing is kept between searches, since a class or a helper may have been patched."""
    search = _Search()
    scan = functools.cache(lambda kind: _scan_class(kind, search))
    names = {
        module: name
        for name, module in model.named_modules(prefix=prefix)
        if not isinstance(module, intercept.CompiledModule)
    }
    kinds = {own_class(x) for x in names if _reaching_in(x, scan(own_class(x)), search)[0]}
    return [
        _layer(intercept.plain_name(name), module, scan(kind), search)
        for module, name in names.items()
        if (kind := own_class(module)) in kinds
    ]
