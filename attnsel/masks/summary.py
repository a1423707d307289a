"""One small tensor that describes a 4-D mask, made on its device a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

Bound = Callable[[], torch.Tensor]
SAME, OTHER = -1, -2

# Models hide a key by adding -10000, which bfloat16 rounds to -9984.
_HIDING_GAP = 9000.0
_LEAD = 100.0  # of a kept key over a hidden one, after any logits are added
# A row of equal values is ordinary attention, until they are so large that they absorb the scores.
_LARGEST_OFFSET = 2e4
_ELEMENTS_AT_ONCE = 2**25
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_TERMS = 128  # of a sum of bools that fits a byte


class Summary(NamedTuple):
    seen: torch.Tensor
    """Bool [B, Sk]: the keys that any row keeps."""
    counts: torch.Tensor
    """[B, H, Sq]: how many keys each row keeps."""
    firsts: torch.Tensor
    """Whether it keeps the first key."""
    changes: torch.Tensor
    """Against the row before: SAME, the one key that it adds, or OTHER."""
    flaws: list[int]
    """Those of `_float_flaws`."""

    @classmethod
    def unpacked(cls, packed: torch.Tensor, shape: torch.Size) -> Summary:
        sizes = [shape[0] * shape[3], *[shape[:3].numel()] * 3]
        seen, *rows, flaws = packed.split([*sizes, len(packed) - sum(sizes)])
        counts, firsts, changes = (each.view(shape[:3]) for each in rows)
        flags = list(map(int, flaws)) or [False, True, False]
        return cls(seen.view(shape[0], -1).bool(), counts, firsts.bool(), changes, flags)


def kept_in(mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return mask
    return (mask == mask.amax(-1, keepdim=True)) & (mask != float("-inf"))


def _float_flaws(mask: torch.Tensor, kept: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """Whether it does more than keep or hide, and whether it holds more than zeros and ones.

    Last, whether two logits that are `reach` apart could give weight to a key that it hides.
    """
    top = mask.amax(-1, keepdim=True)
    gap = torch.where(kept | (mask == -torch.inf), torch.inf, top - mask).amin()
    levels = (gap >= _HIDING_GAP) & ((top.abs() <= _LARGEST_OFFSET) | (top == -torch.inf)).all()
    return torch.stack([~levels, ~((mask == 0) | (mask == 1)).all(), gap < reach + _LEAD])


def _words(kept: torch.Tensor) -> torch.Tensor:
    """Up to eight bools in each integer, so that each op has an eighth of the elements."""
    sizes = (
        kept.shape[3],
        kept.storage_offset(),
        *kept.stride()[:3],
        8 * (kept.stride(3) == 1) or 1,
    )
    return kept.view(next(x for x in _WORDS if not any(size % x.itemsize for size in sizes)))


def _byte_sums(words: torch.Tensor, dim: int) -> torch.Tensor:
    """Partial sums of the bools along `dim`. torch's own sum would first widen them all."""
    whole = words.shape[dim] // _TERMS * _TERMS
    runs, rest = words.split([whole, words.shape[dim] - whole], dim)
    sums = runs.unflatten(dim, (whole // _TERMS, _TERMS)).sum(dim + 1, dtype=words.dtype)
    sums = torch.cat([sums, rest.sum(dim, keepdim=True, dtype=words.dtype)], dim)
    return sums.flatten().view(torch.uint8).view(*sums.shape[:3], -1)


def _changes(words: torch.Tensor) -> torch.Tensor:
    """Of each row but the first."""
    before, after = words[:, :, :-1], words[:, :, 1:]
    differs = before != after
    is_changed, place = differs.max(3, keepdim=True)
    has_more = differs.scatter_(3, place, False).any(3)
    shape = (*place.shape[:3], words.itemsize)
    old, new = (x.gather(3, place).flatten().view(torch.bool).view(shape) for x in (before, after))
    adds_one = ~has_more & ((old != new).sum(3) == 1) & (new & ~old).any(3)
    added = place[..., 0] * words.itemsize + (old != new).max(3).indices
    return torch.where(adds_one, added, torch.where(is_changed[..., 0], OTHER, SAME))


def summarised(mask: torch.Tensor, logit_bound: Bound) -> torch.Tensor:
    """A `Summary`, packed so that there is one wait."""
    is_bool, rows = mask.dtype == torch.bool, mask.shape[2]
    at_once = _ELEMENTS_AT_ONCE * (_words(mask).itemsize if is_bool else 1)
    step, reach = max(1, at_once // (mask.numel() // rows)), None if is_bool else 2 * logit_bound()
    keys, counts, firsts, flaws = [], [], [], []
    changes = [mask.new_full((*mask.shape[:2], 1), OTHER, dtype=torch.int64)]
    for start in range(0, rows, step):
        overlap = min(start, 1)
        chunk = mask[:, :, start - overlap : start + step]
        kept = kept_in(chunk)
        words = _words(kept)
        keys.append(_byte_sums(words, 2).amax((1, 2)))
        counts.append(_byte_sums(words[:, :, overlap:], 3).sum(3))
        firsts.append(kept[:, :, overlap:, 0].clone())
        changes += [_changes(words)] if chunk.shape[2] > 1 else []
        if reach is not None:
            flaws.append(_float_flaws(chunk, kept, reach))
    parts = [torch.stack(keys).amax(0) > 0, *(torch.cat(x, 2) for x in (counts, firsts, changes))]
    parts += [torch.stack(flaws).any(0)] if flaws else []
    return torch.cat([part.flatten().int() for part in parts])
