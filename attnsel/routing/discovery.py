"""Finding the modules whose code can reach SDPA, without running them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from attnsel.core import torch_private
from attnsel.routing.catchers import FUSED_LAYERS

_ATTENTION_NAMES = {
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "dispatch_attention_fn",
    "ALL_ATTENTION_FUNCTIONS",
}
_SEARCH_DEPTH = 6
_METHODS = (types.FunctionType, staticmethod, classmethod)
_being_scanned: set[type] = set()
# These only configure attention, or wrap every module alike.
_IGNORED_BASES = (
    "torch.distributed",
    "diffusers.loaders",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
)


class Layer(NamedTuple):
    name: str
    module: nn.Module
    methods: tuple[str, ...]
    has_compiled_parts: bool
    """It reaches SDPA through a function that the user compiled."""


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    names = frozenset(code.co_names)
    if "getattr" in names and "hasattr" not in names:  # hasattr only asks if torch has SDPA
        names |= _ATTENTION_NAMES.intersection(c for c in code.co_consts if isinstance(c, str))
    return names.union(*inner)


def _referenced_by(function: types.FunctionType) -> Iterator[object]:
    yield vars(function).get("__wrapped__")
    if str(function.__globals__.get("__name__")).startswith("torch."):
        return
    names = _names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    yield from found
    for holder in found:  # helpers.attend(...), Helper.attend(...)
        if isinstance(holder, types.ModuleType | type) and not _is_torch(holder):
            yield from (vars(holder).get(name) for name in names)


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
    return _attention_methods_of(type(target))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _attention_methods_of(kind: type) -> list[object]:
    """For a plain object, such as a processor, whose own methods may call one another."""
    if kind in _being_scanned:
        return []
    _being_scanned.add(kind)
    try:
        classes = [each for each in kind.__mro__ if not _is_torch(each)]
        methods = [m for c in classes for m in vars(c).values() if isinstance(m, _METHODS)]
        search = _Search()
        return [method for method in methods if search.reaches(method, _SEARCH_DEPTH - 2)]
    finally:
        _being_scanned.discard(kind)


class _Search:
    def __init__(self) -> None:
        self.passed_compiled = False
        self._depths: dict[int, tuple[int, object]] = {}

    def reaches(self, target: object, depth: int = _SEARCH_DEPTH) -> bool:
        if target is torch_private.SDPA or target is F.multi_head_attention_forward:
            return True
        if target is None or depth < 0 or self._depths.get(id(target), (-1,))[0] >= depth:
            return False
        self._depths[id(target)] = depth, target
        found = isinstance(target, types.FunctionType) and bool(
            target.__name__ in _ATTENTION_NAMES or _names_in(target.__code__) & _ATTENTION_NAMES
        )
        found = found or any(self.reaches(each, depth - 1) for each in _next_steps(target))
        if found:
            del self._depths[id(target)]
            self.passed_compiled |= torch_private.is_compiled(target)
        return found


@functools.lru_cache(maxsize=1024)
def _scan_class(kind: type) -> tuple[dict[str, frozenset[str]], frozenset[str], bool]:
    """The names that each method uses, the methods that reach SDPA, and if any is compiled."""
    uses: dict[str, frozenset[str]] = {}
    reaching, search = set(), _Search()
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
                if search.reaches(method):
                    reaching.add(name)
    return uses, frozenset(reaching), search.passed_compiled


def _layer(name: str, module: nn.Module) -> Layer | None:
    kind: type = type(module)
    uses, found, compiled = _scan_class(kind)
    used, search = frozenset({"forward"}).union(*uses.values()), _Search()
    reaching = set(found)
    reaching |= {n for n, value in vars(module).items() if n in used and search.reaches(value)}
    if hasattr(module, "set_processor") or isinstance(module, FUSED_LAYERS):
        reaching.add("forward")  # a processor may be replaced by one that calls SDPA
    # Every caller counts too: checkpoint(self._forward) comes back in below forward.
    while callers := {each for each, names in uses.items() if names & reaching} - reaching:
        reaching |= callers
    if not reaching:
        return None
    methods = {n for n in reaching if inspect.isfunction(inspect.getattr_static(kind, n, None))}
    ordered = tuple(sorted(methods | {"forward", "__call__"}))
    return Layer(name or kind.__name__, module, ordered, compiled or search.passed_compiled)


def find_layers(model: nn.Module, prefix: str = "") -> list[Layer]:
    layers = (
        _layer(torch_private.plain_name(name), module)
        for name, module in model.named_modules(prefix=prefix)
        if not isinstance(module, torch_private.CompiledModule)
    )
    return [layer for layer in layers if layer is not None]
