"""Writing a pip command that the user's shell reads as it was meant."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Sequence

from attnsel.advice.target import Target, this_os

SHELLS = ("posix", "cmd", "powershell")
_BARE = re.compile(r"[\w./\\:-]+")


def usual_shell(target: Target) -> str:
    if target.os != "windows" or (this_os() == "windows" and "MSYSTEM" in os.environ):
        return "posix"
    # cmd sets PROMPT. Its quoting suits PowerShell too, unless the program's own path is quoted.
    return "cmd" if this_os() != "windows" or "PROMPT" in os.environ else "powershell"


def join(words: Sequence[str], shell: str) -> str:
    if shell == "posix":
        return shlex.join(words)
    if shell == "cmd":
        return " ".join(word if _BARE.fullmatch(word) else f'"{word}"' for word in words)
    quoted = [w if _BARE.fullmatch(w) else "'{}'".format(w.replace("'", "''")) for w in words]
    return " ".join(quoted if quoted[0] == words[0] else ["&", *quoted])


def pip_install(arguments: Sequence[str], shell: str, here: bool) -> str:
    """With `here`, into this interpreter, whichever `python` comes first on the path."""
    program = [sys.executable if here else "python", "-m", "pip", "install"]
    if here and importlib.util.find_spec("pip") is None:  # as in uv's environments
        program = ["uv", "pip", "install", "--python", sys.executable]
    return join([*program, *arguments], shell)
