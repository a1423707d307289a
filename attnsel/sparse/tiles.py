"""Which tiles each block of queries runs, in plain torch. A skipped tile counts as its mean key."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

_DENSITIES = (0.04, 0.055, 0.075, 0.1, 0.13, 0.17, 0.22, 0.28, 0.35, 0.45, 0.6, 0.8)
_BLOCKS_AT_ONCE = 128


def in_groups(x: torch.Tensor, size: int) -> torch.Tensor:
    """[heads, groups, size, ...], with zeros after the end."""
    padding = [0, 0] * (x.dim() - 2) + [0, -x.shape[1] % size]
    return F.pad(x, padding).reshape(len(x), -1, size, *x.shape[2:])


@dataclass
class Tiles:
    """Some heads, sorted, in float32. The scale is in the queries, and the keys are centred."""

    query: torch.Tensor  # [heads, Sq, D]
    key: torch.Tensor  # [heads, tiles, keys in a tile, D]
    value: torch.Tensor
    count: torch.Tensor
    """Of the kept keys, which come first."""
    block_rows: int

    @cached_property
    def whole(self) -> torch.Tensor:
        """Bool [tiles]. The kernel always runs a last tile that is not whole."""
        _, tiles, size, _ = self.key.shape
        return torch.arange(tiles, device=self.key.device) < self.count // size

    @cached_property
    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.key.mean(2), self.value.mean(2)

    def places(self, metric: torch.Tensor, outliers: int) -> torch.Tensor:
        """[heads, blocks, tiles]: the density from which a tile runs, by the error that it saves.

        That error grows with the tile's weight, and with the spread of its logits and its values.
        """
        logits = in_groups(self.query, self.block_rows).mean(2) @ self.means[0].mT
        spread = (self.key @ metric[:, None]).var(2).sum(2) * self.value.var(2).sum(2)
        worth = logits.where(self.whole, -math.inf).softmax(2) * spread[:, None]
        is_outlier = torch.zeros_like(worth, dtype=torch.bool)
        is_outlier[:, : -(-outliers // self.block_rows)] = True
        is_outlier[:, :, : -(-outliers // self.key.shape[2])] = True
        worth = worth.masked_fill(is_outlier, math.inf).where(self.whole, -1).flatten(1)
        ranks = worth.argsort(dim=1, descending=True, stable=True).argsort(1).view_as(logits)
        return ranks.masked_fill(is_outlier, 0) / (logits.shape[1] * self.whole.sum()).clamp_min(1)

    def _summary_logits(self, query: torch.Tensor) -> torch.Tensor:
        return query @ self.means[0].mT + math.log(self.key.shape[2])

    def _weights(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Exact P as [heads, rows, keys], and its log-sum-exp."""
        logits = self.query[:, rows] @ self.key.flatten(1, 2).mT
        is_hidden = torch.arange(logits.shape[2], device=logits.device) >= self.count
        lse = logits.masked_fill_(is_hidden, -math.inf).logsumexp(2, keepdim=True)
        return logits.sub_(lse).exp_().nan_to_num_(), lse

    def exact(self, rows: torch.Tensor) -> torch.Tensor:
        return self._weights(rows)[0] @ self.value.flatten(1, 2)

    def density_for(self, error: float, places: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """[heads]: the least at which these rows, and at every higher one, are within `error`."""
        weights, lse = self._weights(rows)
        weights = weights.view(*weights.shape[:2], *self.key.shape[1:3])
        masses, parts = weights.sum(3), torch.einsum("hrtn,htnd->hrtd", weights, self.value)
        exact = parts.sum(2, keepdim=True)

        densities = torch.stack([places.new_full((), each) for each in _DENSITIES])
        skipped = (places[:, rows // self.block_rows, None] >= densities[:, None]) & self.whole
        summaries = (self._summary_logits(self.query[:, rows]) - lse).exp()[:, :, None] * skipped
        kept = (~skipped).float()  # [heads, rows, densities, tiles]
        sums = kept @ parts + summaries @ self.means[1][:, None]
        outputs = sums / (kept @ masses[..., None] + summaries.sum(3, keepdim=True))
        is_within = (outputs - exact).square().sum((1, 3)) <= error**2 * exact.square().sum((1, 3))
        return densities.where(is_within.flip(1).cummin(1).values.flip(1), 1.0).amin(1)

    def add_summaries(self, output: torch.Tensor, lse: torch.Tensor, skipped: torch.Tensor) -> None:
        """Merge the skipped tiles into the output of those that ran, whose log-sum-exp is `lse`."""
        for first in range(0, skipped.shape[1], _BLOCKS_AT_ONCE):
            blocks = slice(first, first + _BLOCKS_AT_ONCE)
            rows = slice(blocks.start * self.block_rows, blocks.stop * self.block_rows)
            logits = self._summary_logits(self.query[:, rows])
            by_row = skipped[:, blocks].repeat_interleave(self.block_rows, 1)[:, : logits.shape[1]]
            # The clamp leaves a row that sees no key its zeros.
            parts = [lse[:, rows, None].clamp_min(-1e30), logits.masked_fill_(~by_row, -math.inf)]
            weights = torch.cat(parts, 2).softmax(2)
            output[:, rows] = weights[..., :1] * output[:, rows] + weights[..., 1:] @ self.means[1]
