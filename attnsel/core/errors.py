"""What attnsel raises, and the reasons that it gives."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Rejection:
    """One reason why a backend cannot run something."""

    backend: str
    subject: str
    """What is at fault, such as "dtype", "mask", "training", "head_dim", "package" or "device"."""
    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason} {self.fix}"


class AttnselError(Exception):
    """The base of attnsel's errors."""


class UsageError(AttnselError, ValueError):
    """An argument or a variable is invalid, whatever the backend."""


class UnsupportedError(AttnselError, ValueError):
    """No requested backend can run this; `rejections` holds every reason."""

    def __init__(self, message: str, rejections: Iterable[Rejection] = ()) -> None:
        super().__init__(message)
        self.rejections = list(rejections)
        self._alternatives: list[str] = []

    def restated(self, rejections: Iterable[Rejection], what: str) -> UnsupportedError:
        """For a caller that knows more than the planner did, such as the layer's name."""
        return unsupported(rejections, what, self._alternatives)


class NonFiniteError(AttnselError, FloatingPointError):
    """Under on_nonfinite="raise": `layer` gave NaN or infinity."""

    def __init__(self, message: str, layer: str = "") -> None:
        super().__init__(message)
        self.layer = layer


def unsupported(
    rejections: Iterable[Rejection], what: str, alternatives: Iterable[str] = ()
) -> UnsupportedError:
    rejections, alternatives = list(rejections), list(alternatives)
    lines = []
    for backend in dict.fromkeys(rejection.backend for rejection in rejections):
        lines.append(f"{backend} cannot run {what}:")
        lines += [f"  - {r.reason}\n    {r.fix}" for r in rejections if r.backend == backend]
    if alternatives:
        lines.append(f"These can run it: {', '.join(alternatives)}.")
    error = UnsupportedError("\n".join(lines), rejections)
    error._alternatives = alternatives
    return error


def no_second_derivatives(
    backend: str, reason: str, fix: str = "Use math, in eager code."
) -> UnsupportedError:
    rejection = Rejection(backend, "training", reason, fix)
    return UnsupportedError(f"attnsel: {rejection}", [rejection])


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return matches[0] if matches else None


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
