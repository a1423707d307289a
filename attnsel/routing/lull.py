"""Leaving a layer to torch for a while, where `auto` would choose torch's own kernel anyway.

Catching a call costs tens of microseconds, which a model that is bound by the host feels. A lull
that outlasts its reason costs only speed: the layer then runs as it does without attnsel.

Most of what is left is cache misses, so a lull keeps little of its own.
"""

from __future__ import annotations

import functools
from typing import Any

from attnsel.adapters import registry
from attnsel.dispatch.select import Choice

PASSES = 50


def circumstances(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, ...]:
    """A lull lasts while these stay the same."""
    found: tuple[object, ...] = (registry.revision, type(layer.__dict__.get("processor")))
    for each in (*args, *kwargs.values()):
        found += (None if each is None else getattr(each, "shape", ()),)
    return found


@functools.lru_cache(maxsize=256)
def _shared(value: tuple[object, ...]) -> tuple[object, ...]:
    return value


class Lull:
    __slots__ = ("calls", "choice", "circumstances", "passes")

    def __init__(self, circumstances: tuple[object, ...], choice: Choice, calls: int) -> None:
        """As they were in the last pass that was caught."""
        self.circumstances = _shared(circumstances)
        self.choice, self.calls = choice, calls
        self.passes = PASSES
