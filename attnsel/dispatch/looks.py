"""Looking at a mask's values as seldom as is safe."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import torch

from attnsel.core import mask_reading, torch_private
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.core.platform import capability
from attnsel.dispatch.select import hardware_of


class _Look(NamedTuple):
    version: int
    reading: Reading
    layers: set[Hashable]
    """A layer that comes a second time starts a new pass, which looks again."""


_looks: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Look]]
_looks = weakref.WeakKeyDictionary()
_MOST_VIEWS = 16
# Some models build the same padding anew in each layer, and need its indices only once.
_recent_padding: deque[tuple[Hashable, torch.Tensor, Reading]] = deque(maxlen=4)


def _least_operations(device: tuple[str, int | None]) -> float:
    """What this class of device does in a quarter of a millisecond, which a look may cost."""
    if device[0] == "cpu":
        return 5e7
    return 1e11 if capability(hardware_of(device))[0] in (9, 10) else 2e10


def is_repaid(inputs: Inputs, call: Call) -> bool:
    return inputs.operations * (3.5 if call.training else 1) >= _least_operations(call.device)


def _read(mask: torch.Tensor, lengths: tuple[int, int]) -> Reading:
    is_kept = not torch_private.is_transforming()  # a transform's tensors die with it
    summary, form = mask_reading.summarise(mask), (mask.shape, mask.dtype, mask.device, lengths)
    for known_form, known_summary, reading in tuple(_recent_padding) if is_kept else ():
        if known_form == form and torch.equal(known_summary, summary):
            return reading
    reading = mask_reading.interpret(summary, mask, *lengths)
    if reading.kind in ("none", "padding") and is_kept:
        _recent_padding.appendleft((form, summary, reading))
    if reading.zeros_and_ones:
        warnings.warn(
            "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
            "and hides nothing. To hide keys, pass mask.bool().",
            stacklevel=1,
        )
    return reading


def look(
    mask: torch.Tensor,
    source: torch.Tensor | None,
    lengths: tuple[int, int],
    layer: Hashable | None,
) -> Reading:
    """`mask` is a view or a cast of `source`, which is None if it may change unseen."""
    version = None if source is None else torch_private.version_of(source)
    if source is None or version is None:
        with torch_private.without_dispatch_modes():
            return _read(mask, lengths)
    views = _looks.setdefault(source.untyped_storage(), {})
    view = (source.shape, source.stride(), source.storage_offset(), source.dtype)
    key = (view, mask.shape, mask.dtype, lengths)
    known = views.get(key)
    if known is None or known.version != version or layer in known.layers:
        if len(views) >= _MOST_VIEWS:
            views.clear()
        with torch_private.without_dispatch_modes():
            known = views[key] = _Look(version, _read(mask, lengths), set())
    if layer is not None:
        known.layers.add(layer)
    return known.reading
