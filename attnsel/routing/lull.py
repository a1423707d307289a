"""Leaving a layer to torch for a while, where `auto` would choose torch's own kernel anyway.

Catching a call costs tens of microseconds, which a model that is bound by the host feels. A lull
that outlasts its reason costs only speed: the layer then runs as it does without attnsel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attnsel.adapters import registry
from attnsel.core.torch_private import is_bare_sampling_call
from attnsel.dispatch.select import Choice

PASSES = 50


class Lull:
    def __init__(self, forward: Callable[..., Any], choice: Choice, calls: int) -> None:
        self.forward = forward
        """The layer's own, without attnsel."""
        self.choice, self.calls = choice, calls
        """Of the last pass that was caught."""
        self._passes = PASSES
        self._circumstances: list[object] | None = None

    def holds(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """While the arguments keep their shapes. The first call notes them."""
        now: list[object] = [registry.revision, id(layer.__dict__.get("processor"))]
        for each in (*args, *kwargs.values()):
            now.append(each is None or getattr(each, "shape", ()))
        if self._circumstances is None:
            self._circumstances = now
            return False
        self._passes -= 1
        return self._passes >= 0 and now == self._circumstances and is_bare_sampling_call(layer)
