"""Telling a training step from sampling with gradients left on, in a layer that needs none."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn


class Trainable:
    """Whether any weight of a model needs a gradient. Its layers share one."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self._parts = [weakref.ref(each) for each in parts]
        self._asked: set[int] = set()
        self._answer = False

    def _living(self) -> list[nn.Module]:
        return [part for reference in self._parts if (part := reference()) is not None]

    def with_parts_of(self, earlier: Trainable | None) -> Trainable:
        """A backend for one block does not make the rest of its model unknown."""
        for part in earlier._living() if earlier else ():
            if part not in self._living():
                self._parts.append(weakref.ref(part))
        return self

    def asked_by(self, layer: object) -> bool:
        """The weights are looked at once in each pass, which a layer that asks again begins."""
        if id(layer) in self._asked or not self._asked:
            self._answer = any(
                x.requires_grad for part in self._living() for x in part.parameters()
            )
            self._asked = set()
        self._asked.add(id(layer))
        return self._answer

    def __deepcopy__(self, memo: dict[int, Any]) -> Trainable:
        return Trainable(memo.get(id(part), part) for part in self._living())
