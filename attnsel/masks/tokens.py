"""Picking some of a sequence's tokens: as a view where they lie in one run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from attnsel.compat import state
from attnsel.masks.padding import upload

_MOST_JOINED = 4  # runs. More are gathered by their indices.


class Tokens:
    def __init__(self, runs: Iterable[range], device: torch.device) -> None:
        self.runs: list[range] = []
        for run in filter(None, runs):
            touches = self.runs and self.runs[-1].stop == run.start
            self.runs.append(range(self.runs.pop().start, run.stop) if touches else run)
        self.count, self.is_view, self._device = (
            sum(map(len, self.runs)),
            len(self.runs) < 2,
            device,
        )

    @classmethod
    def undoing(cls, parts: Sequence[Tokens]) -> Tokens:
        """What puts these parts of a sequence back in order, once they are joined."""
        runs = [run for each in parts for run in each.runs]
        ends = itertools.accumulate(map(len, runs))
        places = {x.start: range(end - len(x), end) for x, end in zip(runs, ends, strict=True)}
        return cls([places[start] for start in sorted(places)], parts[0]._device)

    @cached_property
    def _indices(self) -> torch.Tensor:
        with state.without_dispatch_modes():
            runs = [torch.arange(x.start, x.stop, device="cpu") for x in self.runs]
            return upload(torch.cat(runs), self._device)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [B, H, S, ...]. A copy lies as [B, S, H, ...]."""
        if self.is_view:
            return tensor.narrow(2, self.runs[0].start if self.runs else 0, self.count)
        rows = tensor.transpose(1, 2)
        # A trace or a CUDA graph would outlive the indices.
        is_recorded = state.is_capturing(self._device) or state.why_opaque(rows, rows, rows, None)
        if len(self.runs) > _MOST_JOINED and not is_recorded:
            return rows.index_select(1, self._indices).transpose(1, 2)
        return (
            torch.cat([rows[:, x.start : x.stop] for x in self.runs], 1)
            .contiguous()
            .transpose(1, 2)
        )
