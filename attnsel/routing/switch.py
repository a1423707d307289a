"""One reversible change that makes a library's layer call SDPA."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class Switch:
    attribute: str
    before: Any
    after: Any
    holder: object = None
    """Whose attribute it is, if not the layer's."""
    is_exact: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], bool] | None = None
    """From the layer, `before` and a call's arguments: whether the two still agree."""

    def apply(self, layer: nn.Module) -> None:
        setattr(self.holder or layer, self.attribute, self.after)

    def is_applied(self, layer: nn.Module) -> bool:
        """False once the user has chosen something else."""
        return bool(getattr(self.holder or layer, self.attribute, None) == self.after)

    def undo(self, layer: nn.Module) -> None:
        if self.is_applied(layer):
            if hasattr(self.before, "_parallel_config"):  # it may have been enabled since
                self.before._parallel_config = self.after._parallel_config
            setattr(self.holder or layer, self.attribute, self.before)

    def undo_unless_exact(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """The layer then runs its own code, and is reported as not routed."""
        if self.is_exact is not None and not self.is_exact(layer, self.before, args, kwargs):
            self.undo(layer)

    def undone_in(self, state: dict[str, Any]) -> dict[str, Any]:
        """A layer's state for pickling."""
        is_there = self.holder is None and state.get(self.attribute) is self.after
        return state | {self.attribute: self.before} if is_there else state
