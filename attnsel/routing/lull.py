"""Leaving a layer to torch for a while, where `auto` would choose torch's own kernel anyway.

Catching a call costs tens of microseconds, which a model that is bound by the host feels. A lull
that outlasts its reason costs only speed: the layer then runs as it does without attnsel.

Most of what is left is cache misses, so a lull keeps little of its own.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from attnsel.adapters import registry
from attnsel.dispatch.select import Choice

PASSES = 50
_recent: deque[tuple[object, ...]] = deque(maxlen=16)


def circumstances(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, ...]:
    """A lull lasts while these stay the same."""
    found: tuple[object, ...] = (registry.revision, type(layer.__dict__.get("processor")))
    for each in (*args, *kwargs.values()):
        found += (None if each is None else getattr(each, "shape", ()),)
    return found


def _shared(value: tuple[object, ...]) -> tuple[object, ...]:
    """Found by equality, since an argument's shape need not be hashable."""
    known = next((each for each in tuple(_recent) if each == value), None)
    if known is None:
        _recent.appendleft(value)
    return known or value


class Lull:
    __slots__ = ("calls", "choice", "circumstances", "passes")

    def __init__(self, circumstances: tuple[object, ...], choice: Choice, calls: int) -> None:
        """As they were in the last pass that was caught."""
        self.circumstances = _shared(circumstances)
        self.choice, self.calls = choice, calls
        self.passes = PASSES
