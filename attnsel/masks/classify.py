"""Reading a 4-D mask's values to find its type. This waits for the GPU."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.call import READ, Call, Options
from attnsel.masks import blocks
from attnsel.masks.blocks import Blocks, Stretches
from attnsel.masks.convert import is_key_mask
from attnsel.masks.padding import Padding
from attnsel.masks.summary import Bound, Summary, kept_in, summarised


class Dense(NamedTuple):
    """A mask without a structure that attnsel knows."""

    empty_rows: bool
    stretches: Stretches | None = None
    """If it may yet prove to be made of blocks."""


Found = Padding | Blocks | Dense | Literal["causal"] | None
"""None is for a mask that hides nothing."""

# Every layer gets the same mask, and needs its indices only once. An entry is found by the
# values that were just read, so it cannot be stale.
_recent: deque[tuple[Hashable, torch.Tensor, Found]] = deque(maxlen=8)


def _remembered(form: Hashable, values: torch.Tensor, find: Callable[[], Found]) -> Found:
    if state.is_transforming():  # a transform's tensors die with it
        return find()
    for known_form, known_values, found in tuple(_recent):
        if known_form == form and torch.equal(known_values, values):
            return found
    _recent.appendleft((form, values, found := find()))
    return found


def _warn_of_flaws(is_bias: int, has_other_values: int, is_outweighed: int) -> None:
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


def _of_key_mask(seen: torch.Tensor, keys: int, device: torch.device) -> Found:
    if seen.all():
        return None
    return Padding(seen.expand(-1, keys), 2 * seen.any(1, keepdim=True), device)


def _of_summary(summary: Summary, queries: int, keys: int, device: torch.device) -> Found:
    seen, counts, firsts, changes, (is_bias, _, is_outweighed) = summary
    rows, columns, empty_rows = counts.shape[2], seen.shape[1], not counts.all()
    if is_bias or is_outweighed:
        return Dense(empty_rows)
    if (counts == columns).all():
        return None
    is_whole, places = (
        rows > 1 and (rows, columns) == (queries, keys),
        torch.arange(rows, device="cpu"),
    )
    is_stepped = is_whole and (counts == (places + 1).clamp_max(columns)).all() and firsts.all()
    if is_stepped and (changes == places)[..., 1:columns].all():
        return "causal"
    # A row keeps some of the keys that any row keeps, so if it keeps as many, it keeps those.
    is_ordinary = (counts > 0) & (counts == seen.sum(1)[:, None, None])
    kinds = torch.where(is_ordinary, 2, ((counts == 1) & firsts).long())
    if ((kinds > 0) == (counts > 0)).all() and (kinds == kinds[:, :1]).all():
        return Padding(seen.expand(-1, keys), kinds[:, 0], device)
    may_be_blocks = is_whole and not state.is_transforming() and (changes == changes[:, :1]).all()
    return Dense(empty_rows, blocks.stretches_of(changes[:, 0], device) if may_be_blocks else None)


def _as_blocks(dense: Dense, mask: torch.Tensor) -> Found:
    """A second wait, for the first row of each stretch."""
    stretches = dense.stretches
    assert stretches is not None
    kept = kept_in(mask[stretches.places[0], :, stretches.places[1]])
    rows = torch.stack([kept.any(1), kept.all(1)]).cpu()

    def find() -> Found:
        are_heads_alike = torch.equal(rows[0], rows[1])
        return (are_heads_alike and blocks.blocks_of(stretches, rows[0], mask.device)) or dense

    return _remembered(stretches, rows, find)


def classify(mask: torch.Tensor, queries: int, keys: int, logit_bound: Bound) -> Found:
    with state.without_dispatch_modes():
        # What is found holds tensors that are safe to use only on the stream that made them.
        device, stream = mask.device, state.current_stream(mask.device)
        form = (mask.shape, mask.dtype, device, stream, queries, keys)
        if is_key_mask(mask):
            seen = mask.to("cpu", copy=True).flatten(1)
            return _remembered(form, seen, lambda: _of_key_mask(seen, keys, device))
        packed = summarised(mask, logit_bound).cpu()
        summary = Summary.unpacked(packed, mask.shape)
        _warn_of_flaws(*summary.flaws)
        found = _remembered(form, packed, lambda: _of_summary(summary, queries, keys, device))
        return _as_blocks(found, mask) if isinstance(found, Dense) and found.stretches else found


def largest_norms(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Of any query and of any key. Their product bounds the logits."""
    norms = (torch.linalg.vector_norm(x.detach(), dim=-1).amax() for x in (query, key))
    return torch.stack([each.float() for each in norms])


def padding_as_bools(mask: torch.Tensor, logit_bound: Bound) -> torch.Tensor:
    """A float mask with one row, as bools unless it is a bias."""
    is_bias = mask.requires_grad or isinstance(classify(mask, 1, mask.shape[3], logit_bound), Dense)
    return mask if is_bias else kept_in(mask)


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
    if isinstance(found, Blocks):  # the mask stays, since running it as it is may be faster
        return Call(*call.tensors, mask, found, call.kept), options._replace(
            empty_rows=found.empty_rows
        )
    return Call(*call.tensors, None, found, call.kept), options
