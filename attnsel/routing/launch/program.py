"""Running a script or a module as `python` does, with the same `__main__` and tracebacks."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from attnsel.core.errors import UsageError

# What `python -m` itself calls. runpy's public functions discard `__main__` when they return.
_run_module = vars(runpy)["_run_module_as_main"]


class Program(NamedTuple):
    target: str
    is_module: bool
    arguments: list[str]

    @property
    def _holds_main(self) -> bool:
        """It is a folder or a zip file with a `__main__.py`."""
        return not self.is_module and pkgutil.get_importer(self.target) is not None

    def find(self) -> None:
        """Set the import path as Python would, and raise if the program is not there."""
        path = Path(self.target)
        if not self.is_module and not path.exists():
            raise UsageError(
                f"There is no script {self.target!r}, and no such command. "
                "For a module, put -m before its name."
            )
        # Python put our own folder first, except under -I, -P or an embedded Python's ._pth file.
        ours = 0 if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else 1
        folder = path.absolute() if self._holds_main else path.resolve().parent
        sys.path[:ours] = [os.getcwd() if self.is_module else str(folder)]
        if self.is_module and not importlib.util.find_spec(self.target.partition(".")[0] or "-"):
            raise UsageError(f"There is no module {self.target!r}. For a script, leave out -m.")

    def run(self) -> None:
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        try:
            if self.is_module:
                _run_module(self.target)
            elif self._holds_main:
                _run_module("__main__", alter_argv=False)
            else:
                _run_file(os.path.join(os.getcwd(), self.target), vars(main))
        except BaseException:
            sys.excepthook = _without_our_frames(sys.excepthook)
            raise


def _run_file(path: str, namespace: dict[str, Any]) -> None:
    loader: Any
    if path.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    try:
        exec(code, namespace)
    finally:
        if sys.exc_info()[0] is not SystemExit:  # as Python does, before the exit handlers run
            namespace.pop("__file__", None)
            namespace.pop("__cached__", None)


def _without_our_frames(hook: Callable[..., object]) -> Callable[..., object]:
    def show(kind: type, error: BaseException, traceback: types.TracebackType | None) -> None:
        entry = traceback
        while entry is not None:
            if entry.tb_frame.f_globals is globals():
                traceback = entry.tb_next
            entry = entry.tb_next
        hook(kind, error.with_traceback(traceback), traceback)

    return show
