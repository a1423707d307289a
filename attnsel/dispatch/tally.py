"""Adding up what the checks of a layer's lossy calls found, without waiting for the GPU."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.call import Measured

_MOST_PENDING = 64


class Totals(NamedTuple):
    error: float
    """The largest estimate for any head, after mending."""
    redone: int
    density: float | None
    """The mean of sparse calls."""


def summed(verdicts: torch.Tensor) -> torch.Tensor:
    """One verdict that stands for them all."""
    return torch.stack([verdicts[:, 0].amax(), verdicts[:, 1].sum()])


class Tally:
    """For one backend in one layer. The figures stay on the device until a report reads them."""

    def __init__(self) -> None:
        self._verdicts: list[torch.Tensor] = []
        self._densities: list[torch.Tensor] = []
        self._sparse_calls = 0
        self._replayed: dict[torch.device, torch.Tensor] = {}
        """A CUDA graph adds to this in place, since it replays no Python."""

    def add(self, measured: Measured) -> None:
        measured.on_backward = self.add_verdicts
        if measured.verdicts is not None:
            self.add_verdicts(measured.verdicts)
        if measured.densities is not None and not state.is_capturing(measured.densities.device):
            self._sparse_calls += 1
            self._densities.append(measured.densities)
            if len(self._densities) > _MOST_PENDING // 8:
                self._densities = [self._sum_of_densities()]

    def add_verdicts(self, verdicts: torch.Tensor) -> None:
        device, total = verdicts.device, self._replayed.get(verdicts.device)
        if state.is_capturing(device):
            if total is not None:
                total.copy_(summed(torch.cat([total, verdicts])))
            return
        if total is None:
            with state.isolated():
                self._replayed[device] = torch.zeros(1, 2, dtype=torch.float32, device=device)
        self._verdicts.append(verdicts)
        if len(self._verdicts) > _MOST_PENDING:
            with state.without_dispatch_modes():
                self._verdicts = [summed(torch.cat([x.to(device) for x in self._verdicts]))[None]]

    def _sum_of_densities(self) -> torch.Tensor:
        device = self._densities[-1].device
        with state.without_dispatch_modes():
            return torch.stack([each.mean().to(device) for each in self._densities]).sum()

    def totals(self) -> Totals:
        """This waits for the GPU."""
        verdicts = [each.cpu() for each in (*self._verdicts, *self._replayed.values())]
        error, redone = summed(torch.cat(verdicts)).tolist() if verdicts else (0.0, 0)
        density = float(self._sum_of_densities()) / self._sparse_calls if self._densities else None
        return Totals(error, round(redone), density)
