"""Keeping what a layer's sparse calls measured."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attnsel.core.text import table

_MOST_PENDING = 64


class Sparsity:
    """The figures stay on the GPU until a report reads them."""

    def __init__(self) -> None:
        self.calls = 0
        self.lacks_progress = False
        self._pending: list[torch.Tensor] = []
        """Pairs of a sum of densities and a largest error."""

    def note(self, measured: torch.Tensor) -> None:
        self.calls += 1
        self._pending.append(measured)
        if len(self._pending) > _MOST_PENDING:
            self._pending = [self._totals()]

    def _totals(self) -> torch.Tensor:
        device = self._pending[-1].device
        densities, errors = torch.stack([each.to(device) for each in self._pending], 1)
        return torch.stack([densities.sum(), errors.max()])

    def density_and_error(self) -> tuple[float, float]:
        densities, error = self._totals().tolist()
        return densities / self.calls, error


def described(layers: dict[str, Sparsity]) -> Iterator[str]:
    """The report's lines."""
    used = {name: each for name, each in layers.items() if each.calls}
    figures = {name: each.density_and_error() for name, each in used.items()}
    if rows := [[name, f"{x:.2f}", f"{error:.3f}"] for name, (x, error) in figures.items()]:
        yield table(["Sparse layer", "Mean density", "Largest estimated error"], rows)
    if any(each.lacks_progress for each in used.values()):
        yield "Sparsity started at once, since the run's progress is unknown. Pass it to Sparse."
