"""Classifying a 4-D mask by its values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from attnsel.core import masks
from attnsel.core.padding import Padding

# Models hide a key by adding -10000, which bfloat16 rounds to -9984.
_HIDING_GAP = 9000.0
# A row of equal values is ordinary attention, until they are so large that they absorb the scores.
_LARGEST_OFFSET = 2e4
_ELEMENTS_AT_ONCE = 2**25


class Reading(NamedTuple):
    kind: Literal["none", "padding", "causal", "dense"]
    padding: Padding | None = None
    """Of the keys, and perhaps of the queries. None if only the mask's shape was looked at."""
    empty_rows: bool = False
    """Some query may see no key, and nothing else says which."""
    zeros_and_ones: bool = False
    """A float mask that was probably meant to be a bool one."""


NO_MASK = Reading("none")
UNREAD = Reading("dense", empty_rows=True)
UNREAD_PADDING = Reading("padding", empty_rows=True)


def _row_chunks(mask: torch.Tensor) -> Iterator[torch.Tensor]:
    step = max(1, _ELEMENTS_AT_ONCE // (mask.numel() // mask.shape[2]))
    return iter(torch.split(mask, step, 2))


def _kept(mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return mask
    return (mask == mask.amax(-1, keepdim=True)) & (mask != float("-inf"))


def _float_flaws(mask: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """Whether it does more than keep or hide, and whether it holds more than zeros and ones."""
    top = mask.amax(-1, keepdim=True)
    levels = (kept | (mask - top <= -_HIDING_GAP)) & (top.abs() <= _LARGEST_OFFSET)
    plain = [(levels | (top == float("-inf"))).all(), ((mask == 0) | (mask == 1)).all()]
    return ~torch.stack(plain)


def summarise(mask: torch.Tensor) -> torch.Tensor:
    """All that `interpret` needs, as one small tensor, so that there is one wait."""
    if masks.is_padding_by_shape(mask):
        return mask
    keys, counts, flaws = [], [], []
    for chunk in _row_chunks(mask):
        kept = _kept(chunk)
        keys.append(kept.any(2))
        counts.append(kept.sum(3, dtype=torch.int32))
        if mask.dtype != torch.bool:
            flaws.append(_float_flaws(chunk, kept))
    parts = [torch.cat(keys, 1).any(1), torch.cat(counts, 2)]
    parts += [torch.stack(flaws).any(0)] if flaws else []
    return torch.cat([part.flatten() for part in parts])


def _hides_the_future(mask: torch.Tensor) -> bool:
    first, leaks = 0, []
    for chunk in _row_chunks(mask):
        leaks.append(_kept(chunk).triu(first + 1).any())
        first += chunk.shape[2]
    return not torch.stack(leaks).any()


def interpret(summary: torch.Tensor, mask: torch.Tensor, queries: int, keys: int) -> Reading:
    """`summary` is on the CPU. A "causal" result depends on more of the mask than its summary."""
    batch, heads, rows, columns = mask.shape
    if summary.dtype == torch.bool:
        seen = summary.flatten(1)
        padding = Padding(seen.expand(-1, keys), seen.any(1, keepdim=True), mask.device)
        return Reading("padding", padding) if padding.hides_keys or padding.hides_rows else NO_MASK
    seen = summary[: batch * columns].view(batch, columns).bool()
    end = seen.numel() + batch * heads * rows
    counts = summary[seen.numel() : end].view(batch, heads, rows)
    is_bias, has_other_values = list(map(int, summary[end:])) or (False, True)
    if is_bias:
        return Reading("dense", None, not counts.all(), not has_other_values)
    if (counts == columns).all():
        return NO_MASK
    # A row keeps some of the keys that any row keeps, so if it keeps as many, it keeps those.
    kept_rows = counts[:, 0] > 0
    if (counts == (kept_rows * seen.sum(1, keepdim=True))[:, None]).all():
        return Reading("padding", Padding(seen.expand(-1, keys), kept_rows, mask.device))
    staircase = torch.arange(1, rows + 1, device="cpu").clamp_max(columns)
    if (rows, columns) == (queries, keys) and (counts == staircase).all():
        return Reading("causal" if _hides_the_future(mask) else "dense")
    return Reading("dense", empty_rows=not counts.all())
