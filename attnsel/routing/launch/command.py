"""Running any command in the place of this process, for `attnsel run`."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from attnsel.core.errors import UsageError

_PYTHON_FILES = (".py", ".pyw", ".pyc", ".zip", ".pyz")


def find_command(word: str) -> str | None:
    """The program that a word names, unless it is a Python script."""
    path = Path(word)
    if path.suffix.lower() in _PYTHON_FILES or path.is_dir():
        return None
    found = shutil.which(os.path.abspath(word) if path.is_file() else word)
    if found is None and path.suffix.lower() in (".sh", ".bat", ".cmd") and path.is_file():
        raise UsageError(f"{word!r} cannot be started here. For a .sh file, put bash before it.")
    return found


def _for_cmd(words: list[str]) -> str:
    """cmd.exe reads a .bat file's arguments, and would act on & or | outside quotes."""
    if unsafe := [each for each in words if re.search(r'["%\r\n]', each)]:
        raise UsageError(f"A .bat file cannot be given {unsafe[0]!r}, for its quotes or its %.")
    quoted = (each if re.fullmatch(r"[\w.:/\\=-]+", each) else f'"{each}"' for each in words)
    return f'"{os.environ.get("COMSPEC", "cmd.exe")}" /d /s /c "{" ".join(quoted)}"'


def become(program: str, arguments: list[str]) -> int:
    """Its exit code and its signals are this process's own."""
    words = [program, *arguments]
    try:
        if sys.platform != "win32":
            for name in (
                signal.SIGPIPE,
                signal.SIGXFSZ,
            ):  # Python ignores these, and exec keeps that
                signal.signal(name, signal.SIG_DFL)
            os.execv(program, words)
        is_batch = program.lower().endswith((".bat", ".cmd"))
        child = subprocess.Popen(_for_cmd(words) if is_batch else words)
    except OSError as error:
        raise UsageError(f"{program} does not start: {error.strerror}.") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the child too
    return child.wait()
