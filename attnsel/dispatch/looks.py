"""Looking at a mask's values as seldom as is safe."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from attnsel.core import mask_reading, torch_private
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.core.platform import capability
from attnsel.core.transfers import Download
from attnsel.dispatch.select import hardware_of


@dataclass
class _Known:
    version: int | None
    reading: Reading | None = None
    layers: set[Hashable] = field(default_factory=set)
    """A layer that comes a second time starts a new pass, which looks again."""


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Known]]
_known = weakref.WeakKeyDictionary()
_MOST_VIEWS = 16
# Some models build the same padding anew in each layer, and need its indices only once.
_recent_padding: deque[tuple[Hashable, torch.Tensor, Reading]] = deque(maxlen=4)


def operations_in_a_look(device: tuple[str, int | None]) -> float:
    """What this class of device does in a quarter of a millisecond, which a look may cost."""
    if device[0] == "cpu":
        return 5e7
    return 1e11 if capability(hardware_of(device))[0] in (9, 10) else 2e10


def is_repaid(inputs: Inputs, call: Call) -> bool:
    return inputs.operations * (3.5 if call.training else 1) >= operations_in_a_look(call.device)


def _known_of(source: torch.Tensor | None, form: Hashable, layer: Hashable | None) -> _Known:
    version = None if source is None else torch_private.version_of(source)
    if source is None or version is None:
        return _Known(None)
    views = _known.setdefault(source.untyped_storage(), {})
    key = (source.shape, source.stride(), source.storage_offset(), source.dtype, form)
    known = views.get(key)
    if known is None or known.version != version or layer in known.layers:
        if len(views) >= _MOST_VIEWS:
            views.clear()
        known = views[key] = _Known(version)
    if layer is not None:
        known.layers.add(layer)
    return known


class Look:
    """It sends a new mask to the host at once, and waits for it only in `reading`."""

    def __init__(
        self,
        mask: torch.Tensor,
        lengths: tuple[int, int],
        source: torch.Tensor | None = None,
        layer: Hashable | None = None,
    ) -> None:
        """`mask` is a view or a cast of `source`, which is None if it may change unseen."""
        self.stream = torch_private.current_stream(mask)
        """A reading's tensors are safe to use only there."""
        self._mask, self._lengths = mask, lengths
        self._form = (mask.shape, mask.dtype, mask.device, self.stream, lengths)
        self._known = _known_of(source, self._form, layer)
        self.is_new = self._known.reading is None
        if self.is_new:
            with torch_private.without_dispatch_modes():
                self._summary = Download(mask_reading.summarise(mask))

    def reading(self) -> Reading:
        if self._known.reading is None:
            with torch_private.without_dispatch_modes():
                self._known.reading = self._read(self._summary.wait())
        return self._known.reading

    def _read(self, summary: torch.Tensor) -> Reading:
        is_kept = not torch_private.is_transforming()  # a transform's tensors die with it
        for form, known_summary, reading in tuple(_recent_padding) if is_kept else ():
            if form == self._form and torch.equal(known_summary, summary):
                return reading
        reading = mask_reading.interpret(summary, self._mask, *self._lengths)
        if reading.kind in ("none", "padding") and is_kept:
            _recent_padding.appendleft((self._form, summary, reading))
        if reading.zeros_and_ones:
            warnings.warn(
                "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
                "and hides nothing. To hide keys, pass mask.bool().",
                stacklevel=1,
            )
        return reading
