"""Reading a 4-D mask's values to find its type. This waits for the GPU."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Literal

import torch

from attnsel.compat import state
from attnsel.core.request import Mask, Request
from attnsel.masks.types import Dense, Padding, is_key_mask

# Models hide a key by adding -10000, which bfloat16 rounds to -9984.
_HIDING_GAP = 9000.0
# A row of equal values is ordinary attention, until they are so large that they absorb the scores.
_LARGEST_OFFSET = 2e4
_ELEMENTS_AT_ONCE = 2**25
# Every layer gets the same padding, and needs its indices only once. An entry is found by the
# values that were just read, so it cannot be stale.
_recent_padding: deque[tuple[Hashable, torch.Tensor, Padding | None]] = deque(maxlen=4)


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


def _summary(mask: torch.Tensor) -> torch.Tensor:
    """All that `_classify` needs, as one small tensor, so that there is one wait."""
    if is_key_mask(mask):
        return mask
    keys, counts, firsts, flaws = [], [], [], []
    for chunk in _row_chunks(mask):
        kept = _kept(chunk)
        keys.append(kept.any(2))
        counts.append(kept.sum(3, dtype=torch.int32))
        firsts.append(kept[..., 0].clone())
        if mask.dtype != torch.bool:
            flaws.append(_float_flaws(chunk, kept))
    parts = [torch.cat(keys, 1).any(1), torch.cat(counts, 2), torch.cat(firsts, 2)]
    parts += [torch.stack(flaws).any(0)] if flaws else []
    return torch.cat([part.flatten() for part in parts])


def _hides_the_future(mask: torch.Tensor) -> bool:
    first, leaks = 0, []
    for chunk in _row_chunks(mask):
        leaks.append(_kept(chunk).triu(first + 1).any())
        first += chunk.shape[2]
    return not torch.stack(leaks).any()


def _classify(
    summary: torch.Tensor, mask: torch.Tensor, queries: int, keys: int
) -> Mask | Literal["causal"] | None:
    batch, heads, rows, columns = mask.shape
    if summary.dtype == torch.bool:
        seen = summary.flatten(1)
        if seen.all():
            return None
        return Padding(seen.expand(-1, keys), 2 * seen.any(1, keepdim=True), mask.device)
    sizes = [batch * columns, batch * heads * rows, batch * heads * rows]
    seen, counts, firsts, flaws = summary.split([*sizes, len(summary) - sum(sizes)])
    seen, counts = seen.view(batch, columns).bool(), counts.view(batch, heads, rows)
    is_bias, has_other_values = list(map(int, flaws)) or (False, True)
    if is_bias and not has_other_values:
        warnings.warn(
            "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
            "and hides nothing. To hide keys, pass mask.bool().",
            stacklevel=1,
        )
    dense = Dense(mask, empty_rows=not counts.all())
    if is_bias:
        return dense
    if (counts == columns).all():
        return None
    staircase = torch.arange(1, rows + 1, device="cpu").clamp_max(columns)
    is_stepped = rows > 1 and (rows, columns) == (queries, keys) and (counts == staircase).all()
    if is_stepped and _hides_the_future(mask):
        return "causal"
    # A row keeps some of the keys that any row keeps, so if it keeps as many, it keeps those.
    is_ordinary = (counts > 0) & (counts == seen.sum(1)[:, None, None])
    sees_first_only = (counts == 1) & firsts.view_as(counts).bool()
    kinds = torch.where(is_ordinary, 2, sees_first_only.long())
    if ((kinds > 0) == (counts > 0)).all() and (kinds == kinds[:, :1]).all():
        return Padding(seen.expand(-1, keys), kinds[:, 0], mask.device)
    return dense


def classify(mask: torch.Tensor, queries: int, keys: int) -> Mask | Literal["causal"] | None:
    """None for a mask that hides nothing."""
    with state.without_dispatch_modes():
        summary = _summary(mask).to("cpu", copy=True)
        if state.is_transforming():  # a transform's tensors die with it
            return _classify(summary, mask, queries, keys)
        # A padding's tensors are safe to use only on the stream that made them.
        stream = state.current_stream(mask.device)
        form = (mask.shape, mask.dtype, mask.device, stream, queries, keys)
        for known_form, known_summary, padding in tuple(_recent_padding):
            if known_form == form and torch.equal(known_summary, summary):
                return padding
        found = _classify(summary, mask, queries, keys)
    if found is None or isinstance(found, Padding):
        _recent_padding.appendleft((form, summary, found))
    return found


def padding_as_bools(mask: torch.Tensor) -> torch.Tensor:
    """A float mask with one row, as bools unless it is a bias."""
    is_bias = mask.requires_grad or isinstance(classify(mask, 1, mask.shape[3]), Dense)
    return mask if is_bias else _kept(mask)


def with_mask_read(request: Request) -> Request:
    """The same call, with its mask in the narrowest type that means the same."""
    assert request.mask is not None
    found = classify(request.mask.tensor, request.query.shape[2], request.key.shape[2])
    if isinstance(found, str):
        return replace(request, mask=None, is_causal=True, mask_read=True)
    if found is not None and request.is_causal:  # removing keys would move the diagonal
        found = Dense(request.mask.tensor)
    return replace(request, mask=found, mask_read=True)
