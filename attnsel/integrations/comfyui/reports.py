"""Each sampler's report, found by the latent that it gave. ComfyUI may cache that latent."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.core.cache import BoundedCache

_UNKNOWN = (
    "No sampler of this model gave this latent. Connect the sampler's own output, with no node "
    "between. This is the model's last run:"
)


def _fingerprint(samples: Any) -> int:
    """It is the same on any device, in float16, and in parts, as for video with audio."""
    parts = samples.unbind() if samples.is_nested else [samples]
    return sum(int(each.cpu().half().view(torch.int16).sum()) for each in parts)


class Reports:
    def __init__(self) -> None:
        self._last = "This model has not sampled yet."
        self._by_latent: BoundedCache[int, str] = BoundedCache(256)

    def add(self, text: str, model: Any, samples: object) -> None:
        """`samples` are a sampler's result, before the model scales them into a latent."""
        self._last = text
        if isinstance(samples, torch.Tensor) and hasattr(model, "process_latent_out"):
            self._by_latent.put(_fingerprint(model.process_latent_out(samples.float())), text)

    def of(self, latent: dict[str, Any] | None) -> str:
        if not latent:
            return self._last
        return self._by_latent.get(_fingerprint(latent["samples"]), f"{_UNKNOWN}\n{self._last}")
