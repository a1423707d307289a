"""Acting on a module as soon as it has been imported. This loads no torch."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

Execute = Callable[[types.ModuleType], None]


class ImportHook(importlib.abc.MetaPathFinder):
    """For `sys.meta_path`. `around` is called in the place of executing a wanted module."""

    def __init__(
        self, is_wanted: Callable[[str], bool], around: Callable[[Execute, types.ModuleType], None]
    ) -> None:
        self._is_wanted, self._around = is_wanted, around

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._is_wanted(name) or name in sys.modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path) for each in later)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def execute_once(module: types.ModuleType) -> None:
                del loader.exec_module
                self._around(execute, module)

            loader.exec_module = execute_once
        return spec
