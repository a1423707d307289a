"""Known causes of import and launch errors, found by fragments of their messages."""

from __future__ import annotations

import functools
import json
from importlib import resources
from typing import NamedTuple


class Cause(NamedTuple):
    fragments: list[list[str]]
    """It applies if all the fragments of any one list are in the message."""
    cause: str
    fix: str


@functools.cache
def known_causes() -> list[Cause]:
    """The specific ones first."""
    text = resources.files("attnsel.advice").joinpath("causes.json").read_text("utf-8")
    return [Cause(**each) for each in json.loads(text)]


def explain(message: str) -> str | None:
    """The cause and its fix."""
    message = message.lower()
    for each in known_causes():
        if any(all(part.lower() in message for part in parts) for parts in each.fragments):
            return f"{each.cause} {each.fix}"
    return None
