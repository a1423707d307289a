"""Recognising a model's own calls of flash-attn, SageAttention and xformers."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnsel.compat import intercept
from attnsel.core.names import PROVIDED
from attnsel.core.respelling import PYTHON, Respelling, respelled
from attnsel.dispatch.report import Record

_PACKAGES = (
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "sageattention",
    "sageattn3",
    "xformers",
    "mslk",
)
FUNCTIONS = ("flash_attn_", "_flash_attn_", "sageattn", "memory_efficient_attention")
"""How the names of their attention functions start."""


def is_package(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _PACKAGES


def note_direct_call(
    record: Record, layer: str, module: str, function: str, respelling: Respelling = PYTHON
) -> None:
    package, fix = module.partition(".")[0], "Put it on its SDPA branch."
    if package in PROVIDED and "kvcache" not in function and ".cute" not in module:
        provide = f'Call attnsel.provide("{package}") before its code is imported'
        fix = respelled(f"{provide}, or put it on its SDPA branch.", respelling)
    record.note_not_routed(layer, f"calls {function} directly", fix)


def _noting(function: Any, note: Callable[[str, str], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if not (
            torch.compiler.is_dynamo_compiling()
            or intercept.is_interception_suspended()
            or is_package(sys._getframe(1).f_globals.get("__name__"))
        ):
            note(function.__module__, function.__name__)
        return function(*args, **kwargs)

    return noted


def _wrap_functions(module: types.ModuleType, note: Callable[[str, str], None]) -> None:
    for name, value in list(vars(module).items()):
        if (
            name.startswith(FUNCTIONS)
            and inspect.isfunction(value)
            and value.__module__ == module.__name__
        ):
            setattr(module, name, _noting(value, note))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, note: Callable[[str, str], None]) -> None:
        self._note = note

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if is_package(name) else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: types.ModuleType) -> None:
            execute(module)
            _wrap_functions(module, self._note)

        spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


def watch_imports(note: Callable[[str, str], None]) -> None:
    """For `attnsel run`: call `note` with the module and name of each function called directly."""
    sys.meta_path.insert(0, _Finder(note))
