"""Waiting for a process to import torch, and then routing it.

Every process of an environment loads this by its path, before attnsel. So it imports nothing that
Python has not loaded already, and no failure here stops a program.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import types
    from typing import Any

VARIABLE = "ATTNSEL_RUN"
_WANTED = ("torch", "flash_attn", "sageattention", "xformers")
_DEPENDENCIES = ("filelock", "packaging", "platformdirs", "rich")


def _import_attnsel() -> types.ModuleType:
    """This Python's own, or else the one that started it."""
    from importlib import import_module, util

    missing = [name for name in _DEPENDENCIES if util.find_spec(name) is None]
    if missing or sys.version_info < (3, 10):
        raise ImportError(f"it lacks {', '.join(missing) or 'Python 3.10'}")
    if util.find_spec("attnsel") is None:
        path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
        spec: Any = util.spec_from_file_location("attnsel", path)
        sys.modules["attnsel"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["attnsel"])
    return import_module("attnsel.startup.begin")


class Waiter:
    """For `sys.meta_path`. It finds nothing itself, and acts on the first import that matters."""

    is_attnsels_waiter = True

    def __init__(self, enabled: str) -> None:
        self.enabled, self.is_waiting = enabled, True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WANTED or not self.is_waiting:
            return None
        self.is_waiting = False
        settings = os.environ.get(VARIABLE, "").strip() or self.enabled
        if not settings.startswith("{"):  # such as "off"
            return None
        try:
            finders = _import_attnsel().in_this_process(settings)
        except Exception as error:
            message = f"attnsel: {sys.executable} is not routed, since {error}. "
            print(f"{message}Install attnsel for that Python.", file=sys.stderr)
            return None
        return next(filter(None, (each.find_spec(name, path) for each in finders)), None)


def waiters() -> list[Any]:
    return [each for each in sys.meta_path if hasattr(each, "is_attnsels_waiter")]


def install(enabled: str = "") -> None:
    """`enabled` are the settings of `attnsel enable`. Those of `attnsel run` win."""
    if not waiters():
        sys.meta_path.insert(0, Waiter(enabled))
