"""Causes of import and launch errors, from a package's version and from the error itself."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

from attnsel.core.advice.messages import IN_TRITON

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
    """A library that Windows blocks comes first, and one of torch's own that fails comes last."""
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


def explain_torch(message: str) -> str | None:
    """The other causes are about packages that do not suit torch."""
    return _first_match((known_causes()[0], known_causes()[-1]), message)


def explain_warning(output: str) -> str | None:
    """The same for what a package printed while it loaded."""
    return _first_match((each for each in known_causes() if each.warns), output)


def _other_build(version: str, torch: str, cuda: str | None) -> str | None:
    """Most wheels say in their version what they were built for."""
    built = re.search(r"cu(\d\d)\d?torch(\d\.\d+)[.\d]*(andhigher)?", version)
    if built is None:
        return None
    wanted, found = ([int(x) for x in re.findall(r"\d+", each)[:2]] for each in (built[2], torch))
    if wanted > found or (wanted < found and not built[3]):
        return f"torch {built[2]}, and this is {torch}"
    if cuda and built[1] != cuda.partition(".")[0]:
        return f"CUDA {built[1]}, and this torch for CUDA {cuda}"
    return None


def explain_package(error: str, version: str, torch: str, cuda: str | None) -> str:
    """Why an installed package does not load. Its version tells this in any language."""
    other, outside = _other_build(version, torch, cuda), _first_match(known_causes()[:1], error)
    if other and not outside and IN_TRITON not in error:
        return f"It was built for {other}. Reinstall it with the command from `attnsel wheels`."
    return explain(error) or UNKNOWN
