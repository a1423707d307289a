"""Gaussian heads, spoiled in place in the ways that real models' extreme layers are."""

from __future__ import annotations

from collections.abc import Callable

import torch

Spoil = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


def _huge_key_channels(query: torch.Tensor, key: torch.Tensor, _: torch.Tensor) -> None:
    """Four channels hold nearly all of the keys' energy, and the queries hardly use them."""
    key[..., :4] *= 200
    query[..., :4] /= 200


def _text_rows(query: torch.Tensor, *_: torch.Tensor) -> None:
    length = query.shape[-2]
    query[..., length // 3 : length // 3 + length // 50, :] *= 80


def _near_ties(query: torch.Tensor, key: torch.Tensor, _: torch.Tensor) -> None:
    """Each query matches one key by far, and one in a hundred matches a second as well."""
    query.copy_(key * 200)
    pairs = key.shape[-2] // 200
    key[..., :pairs, :] = key[..., -pairs:, :] + 0.01 * key[..., :pairs, :]


def _shared_offset(query: torch.Tensor, key: torch.Tensor, _: torch.Tensor) -> None:
    query[..., :2] += 60
    key[..., :2] += 60


def _huge_shared_channels(query: torch.Tensor, key: torch.Tensor, _: torch.Tensor) -> None:
    query[..., 5:9] *= 16
    key[..., 5:9] *= 16


def _heavy_tails(*tensors: torch.Tensor) -> None:
    for each in tensors:
        each *= (1.2 * each[..., :1].flip(-2)).exp()


def _growing_rows(query: torch.Tensor, *_: torch.Tensor) -> None:
    query *= torch.logspace(-1, 2.3, query.shape[-2], device=query.device)[:, None].to(query)


def _two_scales_of_values(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    """Huge values at keys that nobody attends to coarsen those that matter."""
    query[..., 0], key[..., 0] = 16, 0
    key[..., ::64, 0] = -16
    value[..., ::64, :] *= 300


# The check's constants were chosen on the first kinds, and the others are held out.
TUNED_ON: dict[str, Spoil] = {
    "huge key channels": _huge_key_channels,
    "logits x 20": lambda query, *_: query.mul_(20),
    "logits x 100": lambda query, *_: query.mul_(100),
    "2% of rows x 80": _text_rows,
    "one key x 50": lambda _, key, __: key[..., 7, :].mul_(50),
    "one key x 1000": lambda _, key, __: key[..., 7, :].mul_(1000),
    "one value x 100": lambda _, __, value: value[..., 7, :].mul_(100),
}
HELD_OUT: dict[str, Spoil] = {
    "near ties in 1% of rows": _near_ties,
    "logits with a shared offset": _shared_offset,
    "huge channels in q and k": _huge_shared_channels,
    "heavy-tailed tokens": _heavy_tails,
    "rows from x 0.1 to x 200": _growing_rows,
    "huge unused values": _two_scales_of_values,
}


def head_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """[B, H] relative L2 errors."""
    distances: torch.Tensor = (actual.double() - expected).norm(dim=(2, 3))
    return distances / expected.double().norm(dim=(2, 3)).clamp_min(1e-300)  # type: ignore[no-any-return]
