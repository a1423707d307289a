"""The one type of mask that attnsel knows: groups of query rows, each with its runs of keys.

Padding, packed sequences, causal masks and windows are cases of it. Each strategy needs it in
another form, which is made once for all the layers that share the mask.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch

from attnsel.compat import state
from attnsel.core.call import Call, Structure
from attnsel.core.spec import RUNS_IN_A_ROW, MaskSpec
from attnsel.masks.blocks import Blocks
from attnsel.masks.groups import Group
from attnsel.masks.padding import Padding, padding_in, upload

_T = TypeVar("_T")


class Runs(Structure):
    def __init__(self, samples: list[list[Group]], keys: int, device: torch.device) -> None:
        """Each sample's groups hold all its rows, in order."""
        self.samples = samples[:1] if all(each == samples[0] for each in samples) else samples
        self.keys, self.device = keys, device
        self.padding: Padding | None = padding_in(self.samples, keys, device)
        """If it is no more than that."""
        self._forms: dict[Hashable, Any] = {}

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.samples, self.keys, self.device)

    @cached_property
    def form(self) -> MaskSpec:  # type: ignore[override]
        """A plan for padding serves all its lengths."""
        if self.padding is not None:
            return self.padding.form
        empty_rows = any(not group.edges for each in self.samples for group in each)
        return MaskSpec("dense", empty_rows=empty_rows, blocks=self.blocks.form)

    def lowered(self, name: Hashable, lower: Callable[[], _T]) -> _T:
        if name not in self._forms:
            with torch.inference_mode(False), state.without_dispatch_modes():
                self._forms[name] = lower()
        return self._forms[name]  # type: ignore[no-any-return]

    def edges_of(self, rows: torch.Tensor, least: int = 2) -> torch.Tensor:
        """Int32 [B or 1, 1, rows, edges], on the CPU. A row with fewer ends in empty runs."""
        count = max(least, *(len(group.edges) for each in self.samples for group in each))
        found = []
        for groups in self.samples:
            table = [
                [
                    x.rows.start,
                    *(*x.edges, *[self.keys] * count)[:count],
                    *(*x.slides, *[0] * count)[:count],
                ]
                for x in groups
            ]
            starts, edges, slides = torch.tensor(table, device="cpu").split([1, count, count], 1)
            own = torch.bucketize(rows, starts.flatten().contiguous(), right=True) - 1
            found.append(edges[own] + (rows[:, None] - starts[own]) * slides[own])
        return torch.stack(found)[:, None].int()

    def edges(self, batch: int) -> torch.Tensor:
        """As the kernels that skip hidden tiles take them."""

        def lower() -> torch.Tensor:
            rows = torch.arange(self.samples[0][-1].rows.stop, device="cpu")
            found = self.edges_of(rows, 2 * RUNS_IN_A_ROW)
            return upload(found.expand(batch, -1, -1, -1).contiguous(), self.device)

        return self.lowered(batch, lower)


def runs_of(call: Call) -> Runs:
    assert isinstance(call.structure, Runs)
    return call.structure
