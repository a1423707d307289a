"""Recognising a model's own calls of flash-attn, SageAttention and xformers."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from attnsel.compat import intercept
from attnsel.core.import_hook import Execute, ImportHook
from attnsel.core.names import PROVIDED
from attnsel.core.respelling import PYTHON, Respelling, respelled
from attnsel.dispatch.record import Record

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


def _wrap_functions(
    note: Callable[[str, str], None], execute: Execute, module: types.ModuleType
) -> None:
    execute(module)
    for name, value in list(vars(module).items()):
        if (
            name.startswith(FUNCTIONS)
            and inspect.isfunction(value)
            and value.__module__ == module.__name__
        ):
            setattr(module, name, _noting(value, note))


def watch_imports(note: Callable[[str, str], None]) -> None:
    """For `attnsel run`: call `note` with the module and name of each function called directly."""
    sys.meta_path.insert(0, ImportHook(is_package, functools.partial(_wrap_functions, note)))
