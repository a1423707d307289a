"""Reading a 4-D mask's values to find its type. This waits for the GPU."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.call import READ, Call, Options
from attnsel.masks.convert import is_key_mask
from attnsel.masks.padding import Padding


class Dense(NamedTuple):
    """A mask without a structure that attnsel knows."""

    empty_rows: bool


Found = Padding | Dense | Literal["causal"] | None
"""None is for a mask that hides nothing."""
Bound = Callable[[], torch.Tensor]

# Models hide a key by adding -10000, which bfloat16 rounds to -9984.
_HIDING_GAP = 9000.0
_LEAD = 100.0  # of a kept key over a hidden one, after any logits are added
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


def _float_flaws(mask: torch.Tensor, kept: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """Whether it does more than keep or hide, and whether it holds more than zeros and ones.

    Last, whether two logits that are `reach` apart could give weight to a key that it hides.
    """
    top = mask.amax(-1, keepdim=True)
    gap = torch.where(kept | (mask == -torch.inf), torch.inf, top - mask).amin()
    levels = (gap >= _HIDING_GAP) & ((top.abs() <= _LARGEST_OFFSET) | (top == -torch.inf)).all()
    return torch.stack([~levels, ~((mask == 0) | (mask == 1)).all(), gap < reach + _LEAD])


def _summary(mask: torch.Tensor, logit_bound: Bound) -> torch.Tensor:
    """All that `_classify` needs, as one small tensor, so that there is one wait."""
    if is_key_mask(mask):
        return mask
    keys, counts, firsts, flaws = [], [], [], []
    reach = None if mask.dtype == torch.bool else 2 * logit_bound()
    for chunk in _row_chunks(mask):
        kept = _kept(chunk)
        keys.append(kept.any(2))
        counts.append(kept.sum(3, dtype=torch.int32))
        firsts.append(kept[..., 0].clone())
        if reach is not None:
            flaws.append(_float_flaws(chunk, kept, reach))
    parts = [torch.cat(keys, 1).any(1), torch.cat(counts, 2), torch.cat(firsts, 2)]
    parts += [torch.stack(flaws).any(0)] if flaws else []
    return torch.cat([part.flatten() for part in parts])


def _hides_the_future(mask: torch.Tensor) -> bool:
    first, leaks = 0, []
    for chunk in _row_chunks(mask):
        leaks.append(_kept(chunk).triu(first + 1).any())
        first += chunk.shape[2]
    return not torch.stack(leaks).any()


def _classify(summary: torch.Tensor, mask: torch.Tensor, queries: int, keys: int) -> Found:
    batch, heads, rows, columns = mask.shape
    if summary.dtype == torch.bool:
        seen = summary.flatten(1)
        if seen.all():
            return None
        return Padding(seen.expand(-1, keys), 2 * seen.any(1, keepdim=True), mask.device)
    sizes = [batch * columns, batch * heads * rows, batch * heads * rows]
    seen, counts, firsts, flaws = summary.split([*sizes, len(summary) - sum(sizes)])
    seen, counts = seen.view(batch, columns).bool(), counts.view(batch, heads, rows)
    is_bias, has_other_values, is_outweighed = list(map(int, flaws)) or (False, True, False)
    if is_bias and not has_other_values:
        warnings.warn(
            "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
            "and hides nothing. To hide keys, pass mask.bool().",
            stacklevel=1,
        )
    if is_outweighed and not is_bias:
        warnings.warn(
            "attnsel: the logits may be large enough to outweigh this float mask, so it is added "
            "to them, as SDPA adds it. To hide keys, pass a bool mask or -inf.",
            stacklevel=1,
        )
    dense = Dense(empty_rows=not counts.all())
    if is_bias or is_outweighed:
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


def classify(mask: torch.Tensor, queries: int, keys: int, logit_bound: Bound) -> Found:
    with state.without_dispatch_modes():
        summary = _summary(mask, logit_bound).to("cpu", copy=True)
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


def largest_norms(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Of any query and of any key. Their product bounds the logits."""
    norms = (torch.linalg.vector_norm(x.detach(), dim=-1).amax() for x in (query, key))
    return torch.stack([each.float() for each in norms])


def padding_as_bools(mask: torch.Tensor, logit_bound: Bound) -> torch.Tensor:
    """A float mask with one row, as bools unless it is a bias."""
    is_bias = mask.requires_grad or isinstance(classify(mask, 1, mask.shape[3], logit_bound), Dense)
    return mask if is_bias else _kept(mask)


def with_mask_read(call: Call, options: Options) -> tuple[Call, Options]:
    """The same 4-D call, with its mask in the narrowest form that means the same."""
    query, key, mask = call.query, call.key, call.mask
    assert mask is not None
    scale = max(query.shape[3], 1) ** -0.5 if options.scale is None else abs(options.scale)
    sizes = (query.shape[2], key.shape[2])
    found = classify(mask, *sizes, lambda: largest_norms(query, key).prod() * scale)
    options = options.after(READ)
    if found is None or isinstance(found, str):
        is_causal = options.is_causal or found is not None
        return call.with_mask(None, call.kept), options._replace(is_causal=is_causal)
    if options.is_causal:  # removing keys would move the diagonal
        return call, options
    if isinstance(found, Dense):
        return call, options._replace(empty_rows=found.empty_rows)
    return Call(*call.tensors, None, found, call.kept), options
