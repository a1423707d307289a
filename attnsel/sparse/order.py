"""Sorting each head's queries or keys, so that similar ones share a tile. All is [heads, S, D]."""

from __future__ import annotations

import torch
import torch.nn.functional as F

_LEVELS = 8  # of the tree, which has 256 leaves
_SAMPLE = 8 << _LEVELS
_GOLDEN = 0.6180339887498949


def take(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return x.gather(1, order[..., None].expand(-1, -1, x.shape[2]))


def sample_of(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    """The same kept tokens in every run, at steps that no video's grid repeats."""
    shares = torch.arange(_SAMPLE, device=x.device) * _GOLDEN % 1
    kept_first = keep.argsort(descending=True, stable=True)
    return x[:, kept_first[(shares * keep.sum()).long()]]


def moment_root(x: torch.Tensor) -> torch.Tensor:
    """L, where L L^T is the mean of x x^T."""
    moment = x.mT @ x / x.shape[1]
    diagonal = moment.diagonal(0, 1, 2)
    diagonal += 1e-3 * diagonal.mean(1, keepdim=True) + 1e-30
    return torch.linalg.cholesky_ex(moment)[0]  # type: ignore[no-any-return]


def _centroids(sample: torch.Tensor) -> torch.Tensor:
    """Each group is halved along its main direction, so neighbouring centroids are alike."""
    heads, _, dim = sample.shape
    for level in range(_LEVELS):
        groups = sample.reshape(heads << level, -1, dim)
        centred = groups - groups.mean(1, keepdim=True)
        direction = centred[:, :1].mT
        for _ in range(3):
            direction = F.normalize(centred.mT @ (centred @ direction), dim=1)
        sample = take(groups, (centred @ direction)[..., 0].argsort(dim=1, stable=True))
    return sample.view(heads, 1 << _LEVELS, -1, dim).mean(2)


def sorted_order(
    x: torch.Tensor, keep: torch.Tensor, metric: torch.Tensor, outliers: int
) -> torch.Tensor:
    """The `outliers` least ordinary tokens, then the other kept ones, then the hidden.

    Two keys are alike if the queries score them alike, so `metric` is the other side's
    `moment_root`. Text or audio among video tokens lies in directions that few others use.
    """
    sample = sample_of(x, keep)
    mean = sample.mean(1, keepdim=True)
    x, sample = x - mean, sample - mean
    centroids = _centroids(sample @ metric)
    nearness = torch.baddbmm(-centroids.square().sum(2)[:, None] / 2, x, metric @ centroids.mT)
    places = nearness.argmax(2)
    whitened = torch.linalg.solve_triangular(moment_root(sample), x.mT, upper=False)
    rarest = whitened.square().sum(1).where(keep, -1).topk(outliers).indices
    places = places.scatter(1, rarest, places.gather(1, rarest) - (1 << _LEVELS))
    return places.where(keep, 1 << _LEVELS).argsort(dim=1, stable=True)
