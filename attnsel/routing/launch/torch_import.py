"""Waiting for the script to import torch, which reads the variables that the script sets first."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence

from attnsel.core.advice.messages import one_line
from attnsel.core.errors import UsageError
from attnsel.core.import_hook import Execute, ImportHook


def not_loading(error: BaseException) -> UsageError:
    return UsageError(f"torch does not load: {one_line(error).rstrip('.')}. Run `attnsel doctor`.")


def after_torch(
    on_import: Callable[[], None], on_failure: Callable[[UsageError], None] | None
) -> ImportHook:
    """It calls `on_import` once, before the script's `import torch` returns."""

    def execute_and_start(execute: Execute, module: types.ModuleType) -> None:
        try:
            execute(module)
        except Exception as error:
            if on_failure is not None:
                on_failure(not_loading(error))
            raise
        on_import()

    return ImportHook("torch".__eq__, execute_and_start)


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
