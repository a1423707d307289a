"""Keeping the routing when an embedded Python replaces its process, as ComfyUI's manager does."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def _is_this_python(path: object) -> bool:
    found = shutil.which(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
    # Not by its target: a virtual environment's Python is a link to one that may lack attnsel.
    return found is not None and Path(found).absolute() == Path(sys.executable)


def _routed(words: list[str], launcher: Sequence[str]) -> list[str] | None:
    """Python's command line with the launcher before the program, if it names a program."""
    for index, (before, word) in enumerate(itertools.pairwise(words), 1):
        program, command = [*words[index + (word == "-m") :], "", ""][:2]
        if (Path(program).stem, command) == ("attnsel", "run"):
            return words
        if word == "-m" or not (word.startswith("-") or before in _OPTIONS_WITH_A_VALUE):
            return [*words[:index], *launcher, *words[index:]]
        if word == "-" or (word[1:2] not in ("W", "X", "-") and set(word) & {"c", "m"}):
            break
    return None


def follow_restarts(options: Sequence[str], warn: Callable[[str], None]) -> None:
    """Wrap the two functions in which every `os.exec*` ends."""
    process, launcher = os.getpid(), ["-m", "attnsel", "run", *options]

    def following(execute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(execute)
        def restart(path: Any, argv: Any, *args: Any, **kwargs: Any) -> Any:
            # os.execvp tries each folder on the PATH, and a forked child is not a restart.
            if os.getpid() == process and (isinstance(path, int) or os.path.exists(path)):
                words = [os.fsdecode(each) for each in argv]
                routed = _routed(words, launcher) if _is_this_python(path) else None
                if routed is None:
                    warn(f"attnsel: the script now becomes {words[0]}, which is not routed.")
                argv = routed or argv
            return execute(path, argv, *args, **kwargs)

        return restart

    os.execv, os.execve = following(os.execv), following(os.execve)
