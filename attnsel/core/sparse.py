"""The options of sparse attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real

from attnsel.core.errors import UsageError


def _require_share(name: str, value: object, may_be_zero: bool, example: float) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= float(value) <= 1 and (value or may_be_zero)):  # type: ignore[arg-type]
        span = "from 0 to 1" if may_be_zero else "above 0 and up to 1"
        raise UsageError(f"{name} is {value!r}; pass a number {span}, such as {example}.")


@dataclass(frozen=True)
class Sparse:
    """A backend that skips the least useful tiles. Calls that it does not suit run as `fast`."""

    max_error: float = 0.1
    """The relative L2 error allowed for each head of a call, as exact sample rows show it."""
    start: float = 0.2
    """Calls stay dense until this share of the denoising run is done."""
    density: float | None = None
    """A fixed share of the tiles. Only a `max_error` given beside the backend then applies."""
    progress: Callable[[], float] | None = None
    """Gives the share that is done. A diffusers pipeline and the ComfyUI node have their own."""

    def __post_init__(self) -> None:
        _require_share("max_error", self.max_error, False, 0.1)
        _require_share("start", self.start, True, 0.2)
        if self.density is not None:
            _require_share("density", self.density, False, 0.2)
        is_function = callable(self.progress) and isinstance(self.progress, Hashable)
        if self.progress is not None and not is_function:
            raise UsageError(f"progress is {self.progress!r}; pass a function or None.")


def options_in(choice: object) -> Sparse | None:
    """The Sparse that a user gave as a backend, alone or in a list. Traceable."""
    items = choice if isinstance(choice, (list, tuple)) else [choice]
    found = [each for each in items if isinstance(each, Sparse)]
    return found[0] if found else None
