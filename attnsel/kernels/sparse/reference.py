"""The sparse kernels' arithmetic in plain torch, on one head's [S, D] float32 tensors.

It leaves out hidden keys, values that are not finite, and the attention kernel's own rounding.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from attnsel.kernels.scheme import padded_head_dim
from attnsel.kernels.sparse import scheme
from attnsel.kernels.sparse.scheme import Shape


def _sample(x: torch.Tensor, count: int) -> torch.Tensor:
    return x[(torch.arange(count) * scheme.GOLDEN_STEP & 0xFFFF) * len(x) >> 16]


def _threshold(scores: torch.Tensor, share: float) -> torch.Tensor:
    """The lowest that at most `share` of the sampled scores are above."""
    ranked = _sample(scores.flatten(), scheme.SAMPLED_SCORES).sort(descending=True).values
    return F.pad(ranked, (0, 1), value=-math.inf)[round(share * len(ranked))]


def _nearness(x: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    return x @ centroids.T - centroids.square().sum(1) / 2


def _centroids(sample: torch.Tensor, count: int) -> torch.Tensor:
    members = F.one_hot(_nearness(sample, sample[:count]).argmax(1), count).T.float()
    centroids = members @ sample / members.sum(1, keepdim=True).clamp_min(1)
    for level in range(count.bit_length() - 2):
        groups = centroids.reshape(1 << level, -1, sample.shape[1])
        centred = groups - groups.mean(1, keepdim=True)
        along = centred @ centred[:, :1].mT
        for _ in range(scheme.POWER_ITERATIONS - 1):
            along = centred @ (centred.mT @ F.normalize(along, dim=1))
        centroids = groups.take_along_dim(along.argsort(dim=1, stable=True), 1)
    return centroids.flatten(0, 1)


def _rarity(x: torch.Tensor) -> torch.Tensor:
    sample = F.normalize(_sample(x, scheme.SAMPLED_TOKENS), dim=1)
    common = sample.T @ sample / (sample.square().sum() + 1e-30)
    rare = (torch.eye(len(common)) - common).matrix_power(2**scheme.SQUARINGS)
    return (x @ rare).square().sum(1)


def _order(x: torch.Tensor, other_size: torch.Tensor, outliers: int) -> torch.Tensor:
    dim = padded_head_dim(x.shape[1])
    gain = (other_size / (other_size.sum() / dim + 1e-30) + scheme.LEAST_GAIN).sqrt()
    x, count = x - _sample(x, scheme.SAMPLED_TOKENS).mean(0), scheme.centroid_count(dim)
    centroids = _centroids(_sample(x, scheme.SAMPLED_TOKENS) * gain, count)
    rarity = _rarity(x[:, :count])
    is_rare = (rarity > _threshold(rarity, outliers / len(x))) & (outliers > 0)
    return torch.where(is_rare, -rarity, _nearness(x * gain, centroids).argmax(1)).argsort(
        stable=True
    )


def orders(
    query: torch.Tensor, key: torch.Tensor, outliers: int
) -> tuple[torch.Tensor, torch.Tensor]:
    queries, keys = (_sample(x, scheme.SAMPLED_TOKENS) for x in (query, key))
    key_size, query_size = keys.var(0, correction=0), queries.square().mean(0)
    return _order(query, key_size, outliers), _order(key, query_size, outliers)


class Head:
    """With its tokens in these orders."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        orders: tuple[torch.Tensor, torch.Tensor],
        scale: float,
        shape: Shape,
    ) -> None:
        self.query_size = _sample(tensors[0], scheme.SAMPLED_TOKENS).square().mean(0)
        self.query = tensors[0][orders[0]] * scale
        self.key, self.value, self.shape = tensors[1][orders[1]], tensors[2][orders[1]], shape
        self.whole = len(self.key) // shape.tile_keys
        self.key_tiles, self.value_tiles = (
            x[: self.whole * shape.tile_keys].unflatten(0, (self.whole, shape.tile_keys))
            for x in (self.key, self.value)
        )

    def worth(self) -> torch.Tensor:
        """[blocks, whole tiles], in log2 units."""
        spread = (self.key_tiles.var(1, correction=0) @ self.query_size + 1e-30).log2()
        spread += (self.value_tiles.var(1, correction=0).sum(1) + 1e-30).log2()
        places = 2 * torch.arange(scheme.VOTERS) + 1
        blocks = self.query.split(self.shape.block_rows)
        voters = torch.stack([each[places * len(each) // (2 * scheme.VOTERS)] for each in blocks])
        weight = (voters @ self.key_tiles.mean(1).T).log_softmax(2).logsumexp(1)
        worth = weight / math.log(2) + spread
        worth[: self.shape.dense_blocks] = worth[:, : self.shape.dense_tiles] = math.inf
        return worth  # type: ignore[no-any-return]

    def runs(self, density: float) -> torch.Tensor:
        """Bool [blocks, whole tiles]."""
        worth = self.worth()
        return worth.isinf() | (worth > _threshold(worth, density))

    def attend(self, places: torch.Tensor, runs: torch.Tensor) -> torch.Tensor:
        """Each tile that is skipped counts as so many copies of its mean key and mean value."""
        size, runs = self.shape.tile_keys, runs[places // self.shape.block_rows]
        seen = F.pad(runs.repeat_interleave(size, 1), (0, len(self.key) % size), value=True)
        bias = torch.cat([seen.log(), (~runs * size).log()], 1)
        keys = torch.cat([self.key, self.key_tiles.mean(1)])
        values = torch.cat([self.value, self.value_tiles.mean(1)])
        return (self.query[places] @ keys.T + bias).softmax(1) @ values

    def sample_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Their places, and their exact output."""
        steps = 4 * torch.arange(scheme.SAMPLE_ROWS) + 1
        places = steps * len(self.query) // (4 * scheme.SAMPLE_ROWS)
        return places, (self.query[places] @ self.key.T).softmax(1) @ self.value

    def errors_by_density(self) -> dict[float, float]:
        places, exact = self.sample_rows()
        exponents = torch.linspace(1, 0, scheme.DENSITIES).tolist()
        return {
            density: float((self.attend(places, self.runs(density)) - exact).norm() / exact.norm())
            for density in (scheme.LOWEST_DENSITY**each for each in exponents)
        }

    def density_for(self, allowed: float) -> float:
        """The least at which the sample rows are within `allowed`, as at every higher one."""
        errors = self.errors_by_density()
        failed = max((each for each in errors if each < 1 and errors[each] > allowed), default=0)
        return min(each for each in errors if each > failed)
