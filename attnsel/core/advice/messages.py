"""Shortening an error to one line that still says what went wrong."""

from __future__ import annotations

import re
import subprocess
import traceback

_ROOM = 400
IN_TRITON = "(in Triton)"
_TELLING = re.compile(
    r"error\b|fatal|fail|cannot|can't|unable|not (found|defined|support)|no such|undefined"
    r"|unsupported|invalid|illegal|fault\b",
    re.IGNORECASE,
)


def _elided(text: str, room: int) -> str:
    """A long line has a path or a command in its middle, and its point at one end."""
    return text if len(text) <= room else f"{text[: room // 2]} ... {text[-room // 2 :]}"


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(" ".join(line.split()) for line in text.splitlines() if line.strip()))


def gist(text: str) -> str:
    """All of a short text. Of a compiler's log, its ends and the lines that report a failure."""
    lines = _lines(text)
    if len(" ".join(lines)) <= _ROOM:
        return " ".join(lines)
    telling = [line for line in lines[1:] if _TELLING.search(line)]
    kept = dict.fromkeys([lines[0], *telling[:2], *(telling or lines)[-1:]])
    return " ".join(_elided(line, _ROOM // min(len(kept), 2)) for line in kept)


def last_words(output: str) -> str:
    """The last line that reports a failure, since a dump of the stack may follow it."""
    lines = _lines(output)
    telling = [line for line in lines[-60:] if _TELLING.search(line)]
    return _elided((telling or lines or [""])[-1], _ROOM)


def _described(error: BaseException) -> str:
    text = gist(str(error))
    if isinstance(error, subprocess.CalledProcessError) and (said := error.stderr or error.output):
        text += f" {gist(said.decode(errors='replace') if isinstance(said, bytes) else str(said))}"
    return f"{type(error).__name__}: {text}"


def _passed_through_triton(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(str(each.f_globals.get("__name__")).split(".")[0] == "triton" for each in frames)


def one_line(error: BaseException) -> str:
    """With the first error of its chain, where a library has wrapped that in its own."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    first = f" From {_described(chain[-1])}" * (str(chain[-1]) not in str(error))
    return _described(error) + first + f" {IN_TRITON}" * any(map(_passed_through_triton, chain))
