"""Whether a call under `Sparse` runs sparse, and keeping what such calls measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from attnsel.core.request import Request
from attnsel.core.text import table

SHORTEST = 8192  # with fewer tokens, sorting them cannot repay its time
EARLY = "the run had not reached `start`"


class Sparsity:
    """Of one layer. The sums stay on the GPU until a report reads them."""

    def __init__(self) -> None:
        self.calls = 0
        self.densities: torch.Tensor | float = 0.0
        self.error: torch.Tensor | float = 0.0
        self.dense: Counter[str] = Counter()
        """Why calls were kept dense."""
        self.lacks_progress = False

    def note(self, density: torch.Tensor, error: torch.Tensor) -> None:
        if isinstance(self.error, torch.Tensor) and isinstance(self.densities, torch.Tensor):
            error = error.maximum(self.error.to(error))
            density = density + self.densities.to(density)
        self.calls, self.densities, self.error = self.calls + 1, density, error


def why_unsuited(request: Request) -> str:
    """The reasons that are not among the backend's limits."""
    lengths = {x.shape[-2] if x.dim() > 1 and not x.is_nested else 0 for x in request.tensors}
    if len(lengths) > 1:
        return "they were cross-attention"
    return f"they had fewer than {SHORTEST} tokens" if max(lengths) < SHORTEST else ""


def described(layers: dict[str, Sparsity]) -> Iterator[str]:
    """The report's lines."""
    rows = [
        [name, f"{float(each.densities) / each.calls:.2f}", f"{float(each.error):.3f}"]
        for name, each in layers.items()
        if each.calls
    ]
    if rows:
        yield table(["Sparse layer", "Mean density", "Largest estimated error"], rows)
    for reason, count in sum((each.dense for each in layers.values()), Counter[str]()).items():
        yield f"Dense calls, since {reason}: {count}"
    if any(each.calls and each.lacks_progress for each in layers.values()):
        yield "Sparsity started at once, since the run's progress is unknown. Pass it to Sparse."
