"""`attnsel run`: an unedited script or module, with all its SDPA calls routed."""

from __future__ import annotations

import atexit
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from attnsel.core.errors import UsageError
from attnsel.routing.process import WholeProcess


def _print_report(routing: WholeProcess) -> None:
    rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    sys.stdout.flush()
    sys.stderr.write(f"\nattnsel report{rank}\n{routing.summary()}\n")  # in one piece among ranks


def prepare(backend: str, target: str, is_module: bool) -> None:
    """Everything that can be refused."""
    routing = WholeProcess(backend)
    if not is_module and not Path(target).exists():
        raise UsageError(f"There is no script {target!r}. For a module, put -m before its name.")
    # Python put our own folder first, except under -I, -P or an embedded Python's ._pth file.
    ours = 0 if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else 1
    sys.path[:ours] = [os.getcwd() if is_module else str(Path(target).resolve().parent)]
    if is_module and importlib.util.find_spec(target.partition(".")[0] or "-") is None:
        raise UsageError(f"There is no module {target!r}. For a script, leave out -m.")
    routing.start()
    atexit.register(_print_report, routing)  # after the script's threads and its traceback


def run(target: str, is_module: bool, arguments: list[str]) -> None:
    sys.argv = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
