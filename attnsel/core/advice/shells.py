"""Writing a pip command that the user's shell reads as it was meant."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Sequence

from attnsel.core.advice.target import Target, this_os

SHELLS = ("posix", "cmd", "powershell")
_EITHER = "cmd or powershell"
_BARE = re.compile(r"[\w./\\:-]+")


def usual_shell(target: Target) -> str:
    if target.os != "windows" or (this_os() == "windows" and "MSYSTEM" in os.environ):
        return "posix"
    # cmd sets PROMPT, but a PowerShell that was started from cmd inherits it.
    return _EITHER if this_os() != "windows" or "PROMPT" in os.environ else "powershell"


def join(words: Sequence[str], shell: str) -> str:
    if shell == "posix":
        return shlex.join(words)
    if shell == "cmd":
        return " ".join(word if _BARE.fullmatch(word) else f'"{word}"' for word in words)
    quoted = [w if _BARE.fullmatch(w) else "'{}'".format(w.replace("'", "''")) for w in words]
    return " ".join(quoted if quoted[0] == words[0] else ["&", *quoted])


def pip(arguments: Sequence[str], shell: str, here: bool) -> list[str]:
    """The command, and on a second line PowerShell's, if the shell is in doubt and they differ.

    With `here`, it is for this interpreter, whichever `python` comes first on the path.
    """
    words = [sys.executable if here else "python", "-m", "pip", *arguments]
    if here and importlib.util.find_spec("pip") is None:  # as in uv's environments
        words = ["uv", "pip", arguments[0], "--python", sys.executable, *arguments[1:]]
    if shell != _EITHER:
        return [join(words, shell)]
    command = join(words, "cmd")
    suits_both = not re.search(r'^"|[$`]', command)
    return [command] if suits_both else [command, f"In PowerShell: {join(words, 'powershell')}"]
