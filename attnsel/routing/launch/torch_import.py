"""Waiting for the script to import torch, which reads the variables that the script sets first."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from attnsel.core.advice.messages import one_line
from attnsel.core.errors import UsageError


def not_loading(error: BaseException) -> UsageError:
    return UsageError(f"torch does not load: {one_line(error).rstrip('.')}. Run `attnsel doctor`.")


class AfterTorch(importlib.abc.MetaPathFinder):
    """An import hook that calls `on_import` once, before the script's `import torch` returns."""

    def __init__(
        self, on_import: Callable[[], None], on_failure: Callable[[UsageError], None]
    ) -> None:
        self._on_import, self._on_failure = on_import, on_failure

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or name in sys.modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path) for each in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_start(module: types.ModuleType) -> None:
            del loader.exec_module
            try:
                execute(module)
            except Exception as error:
                self._on_failure(not_loading(error))
            self._on_import()

        loader.exec_module = execute_and_start
        return spec


class ImportsTorch(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For a provided package that the script imports before torch, as the real one would."""

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._packages or "torch" in sys.modules:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        importlib.import_module("torch")  # routing starts, and provides the package
        return sys.modules[spec.name]

    def exec_module(self, module: types.ModuleType) -> None:
        """It is complete already."""
