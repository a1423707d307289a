"""Leaving a layer to torch for a while, where `auto` would choose torch's own kernel anyway.

Catching a call costs tens of microseconds, which a model that is bound by the host feels. A lull
that outlasts its reason costs only speed: the layer then runs as it does without attnsel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from attnsel.adapters import registry
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice

PASSES = 50


def circumstances(
    policy: Policy | None, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[object]:
    """A tensor counts by its shape, and anything else by whether it is there."""
    shapes = [getattr(each, "shape", each is None) for each in (*args, *kwargs.values())]
    return [policy, registry.revision, id(layer.__dict__.get("processor")), shapes]


@dataclass
class Lull:
    circumstances: list[object]
    choice: Choice
    calls: int
    """In the last pass that was caught."""
    passes: int = PASSES
