"""Finding the runs of keys in a 4-D mask's values. This waits for the GPU."""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Literal

import torch

from attnsel.compat import state
from attnsel.core.call import READ, Call, Options
from attnsel.masks import breaks, groups
from attnsel.masks.breaks import Bound, Reading, kept_in
from attnsel.masks.groups import FAR, Group
from attnsel.masks.runs import Runs

MOST_BLOCKS = 256  # calls, in all samples that differ
_MOST_GROUPS = 1024  # of a sample. A region of an image has one in each of its lines.
_FEWEST_ROWS = 4  # in the mean block. Any mask at all has blocks of one row.

Found = Runs | Literal["none", "causal", "dense"]

# Every layer gets the same mask, and needs its runs only once. An entry is found by the values
# that were just read, so it cannot be stale.
_recent: deque[tuple[Hashable, Found]] = deque(maxlen=8)


def remembered(facts: Hashable, device: torch.device, find: Callable[[], Found]) -> Found:
    if state.is_transforming():  # a transform's tensors die with it
        return find()
    # What is found holds tensors that are safe to use only on the stream that made them.
    facts = (device, state.current_stream(device), facts)
    for known, found in tuple(_recent):
        if known == facts:
            return found
    with state.without_dispatch_modes():
        _recent.appendleft((facts, found := find()))
    return found


def narrowest(samples: list[list[Group]], keys: int, device: torch.device) -> Found:
    if all(groups.is_window(each, keys, FAR) for each in samples):
        return "none"
    if samples[0][-1].rows.stop > 1 and all(groups.is_window(each, keys, 0) for each in samples):
        return "causal"
    return Runs(samples, keys, device)


def _warn_of_flaws(reading: Reading) -> None:
    if reading.is_bias and not reading.has_other_values:
        warnings.warn(
            "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
            "and hides nothing. To hide keys, pass mask.bool().",
            stacklevel=1,
        )
    if reading.is_outweighed and not reading.is_bias:
        warnings.warn(
            "attnsel: the logits may be large enough to outweigh this float mask, so it is added "
            "to them, as SDPA adds it. To hide keys, pass a bool mask or -inf.",
            stacklevel=1,
        )


def _groups_in(
    places: tuple[int, ...], shape: torch.Size, queries: int, keys: int
) -> list[list[Group]]:
    """Each sample's, or nothing if there are too many. The mask may have one row or one column."""
    batch, _, rows, columns = shape
    by_sample: list[dict[int, set[int]]] = [defaultdict(set) for _ in range(batch)]
    for line, column in (divmod(place, columns + 2) for place in places):
        by_sample[line // rows][line % rows].add(column)
    samples = []
    for own in by_sample:
        if (found := groups.from_breaks(own, rows, _MOST_GROUPS)) is None:
            return []
        if rows < queries:
            found = [found[0]._replace(rows=range(queries))]
        if columns < keys:
            found = [Group.fixed(each.rows, each.edges and (0, keys)) for each in found]
        samples.append(found)
    return samples


def _is_worth_finding(runs: Runs) -> bool:
    distinct = sum(len({each[1:] for each in own}) for own in runs.samples)
    rows = sum(own[-1].rows.stop for own in runs.samples)
    return distinct * _FEWEST_ROWS <= rows and runs.blocks.form.calls <= MOST_BLOCKS


def classify(
    mask: torch.Tensor, queries: int, keys: int, logit_bound: Bound, is_causal: bool = False
) -> Found:
    with state.without_dispatch_modes():
        reading = breaks.read(mask, logit_bound)
    _warn_of_flaws(reading)
    if (places := reading.breaks) is None or reading.is_bias or reading.is_outweighed:
        return "dense"

    def find() -> Found:
        samples = _groups_in(places, mask.shape, queries, keys)
        if is_causal:
            samples = [list(groups.clipped(each, highest=0)) for each in samples]
        found = narrowest(samples, keys, mask.device) if samples else "dense"
        if isinstance(found, Runs) and found.padding is None:
            return found if not state.is_transforming() and _is_worth_finding(found) else "dense"
        return found

    return remembered((mask.shape, queries, keys, is_causal, places), mask.device, find)


def largest_norms(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Of any query and of any key. Their product bounds the logits."""
    norms = (torch.linalg.vector_norm(x.detach(), dim=-1).amax() for x in (query, key))
    return torch.stack([each.float() for each in norms])


def padding_as_bools(mask: torch.Tensor, logit_bound: Bound) -> torch.Tensor:
    """A float mask with one row, as bools unless it is a bias."""
    is_bias = mask.requires_grad or classify(mask, 1, mask.shape[3], logit_bound) == "dense"
    return mask if is_bias else kept_in(mask)


def narrowed(call: Call, options: Options, found: Found) -> tuple[Call, Options]:
    """The same 4-D call, with what was found in the place of its mask and of `is_causal`."""
    if found == "dense":
        return call, options
    if not isinstance(found, Runs):
        return call.with_mask(None, call.kept), options._replace(is_causal=found == "causal")
    # Where blocks were found the mask stays, since running it as it is may be faster.
    mask = None if found.padding else call.mask
    is_causal = options.is_causal and mask is not None
    return Call(*call.tensors, mask, found, call.kept), options._replace(is_causal=is_causal)


def with_mask_read(call: Call, options: Options) -> tuple[Call, Options]:
    query, key, mask = call.query, call.key, call.mask
    assert mask is not None
    scale = max(query.shape[3], 1) ** -0.5 if options.scale is None else abs(options.scale)
    sizes = (query.shape[2], key.shape[2])
    found = classify(
        mask, *sizes, lambda: largest_norms(query, key).prod() * scale, options.is_causal
    )
    return narrowed(call, options.after(READ), found)
