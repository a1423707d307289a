"""Where a call comes from, and what a checkpoint around it must repeat."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from attnsel.core.mask_reading import Reading
from attnsel.dispatch.measured.candidates import Candidate
from attnsel.dispatch.select import Choice


class Pins:
    """Decisions of a checkpoint's forward that its recompute might take otherwise."""

    def __init__(self) -> None:
        self.candidates: dict[Hashable, Candidate] = {}
        self.guesses: dict[Hashable, Reading | None] = {}
        self.unread: dict[Hashable, Choice | None] = {}


class Site(NamedTuple):
    name: str = "this call"
    float32_weights: Callable[[], list[str]] = list
    layer: Hashable | None = None
    compiled: bool = False
    """Compiled code reuses a tensor's memory without counting that as a change."""
    pins: Pins | None = None
    recomputing: bool = False

    @property
    def is_eager_layer(self) -> bool:
        return self.layer is not None and not self.compiled
