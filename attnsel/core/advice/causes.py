"""Known causes of import and launch errors, found by fragments of their messages."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

UNKNOWN = "attnsel does not know this error's cause."


class Cause(NamedTuple):
    fragments: list[list[str]]
    """It applies if all the fragments of any one list are in the message."""
    cause: str
    fix: str
    warns: bool = False
    """A package may print this and carry on. Other errors that it prints, it has dealt with."""


@functools.cache
def known_causes() -> list[Cause]:
    """The specific ones first."""
    text = resources.files("attnsel.core.advice").joinpath("causes.json").read_text("utf-8")
    return [Cause(**each) for each in json.loads(text)]


def _first_match(causes: Iterable[Cause], message: str) -> str | None:
    message = message.lower()
    for each in causes:
        if any(all(part.lower() in message for part in parts) for parts in each.fragments):
            return f"{each.cause} {each.fix}"
    return None


def explain(message: str) -> str | None:
    """The cause of an error, and its fix."""
    return _first_match(known_causes(), message)


def explain_warning(output: str) -> str | None:
    """The same for what a package printed while it loaded."""
    return _first_match((each for each in known_causes() if each.warns), output)
