"""Which keys and queries a padding mask keeps, known on the host."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Literal

import torch

from attnsel.core.transfers import upload

Way = Literal["mask", "split", "pack"]
"""Give the kernel a mask, or the kept keys a sample at a time, or all of them end to end."""


class Padding:
    """Its tensors are made once, since one mask serves many layers."""

    def __init__(self, keys: torch.Tensor, rows: torch.Tensor, device: torch.device) -> None:
        """`keys` [B or 1, Sk] and `rows` [B or 1, Sq or 1] are bool CPU tensors of what is kept."""
        self.hides_rows = not rows.all()
        if self.hides_rows:
            # No kernel is given an empty set of keys. Such a sample's rows are all zeroed anyway.
            keys = keys.clone()
            keys[:, 0] |= ~keys.any(1)
        self._keys = keys[:1] if torch.equal(keys[1:], keys[:-1]) else keys
        self._rows, self._device = rows, device
        self._packings: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._offsets: dict[tuple[int, ...], torch.Tensor] = {}
        self.counts: tuple[int, ...] = tuple(map(int, self._keys.sum(1)))
        """Kept keys for each sample, or one count if all samples keep the same keys."""
        self.hides_keys = min(self.counts) < keys.shape[1]

    @cached_property
    def starts(self) -> tuple[int, ...] | None:
        """Each sample's first kept key, if none has a hole."""
        firsts = list(map(int, self._keys.byte().argmax(1)))
        spans = zip(self._keys, firsts, self.counts, strict=True)
        whole = all(keys[first : first + count].all() for keys, first, count in spans)
        return tuple(firsts) if whole else None

    @cached_property
    def mask(self) -> torch.Tensor | None:
        """Bool [B or 1, 1, 1, Sk]."""
        return upload(self._keys[:, None, None], self._device) if self.hides_keys else None

    @cached_property
    def kept_rows(self) -> torch.Tensor | None:
        """Bool [B or 1, 1, Sq or 1, 1], unless every query sees a key."""
        return upload(self._rows[:, None, :, None], self._device) if self.hides_rows else None

    def packing(self, batch: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Among all B * Sk keys: the kept ones, each one's place among those, and the hidden."""
        if batch not in self._packings:
            keys = self._keys.expand(batch, -1).flatten()
            parts = (
                keys.nonzero()[:, 0],
                (keys.cumsum(0) - 1).clamp_min(0),
                (~keys).nonzero()[:, 0],
            )
            joined = upload(torch.cat(parts), self._device)
            kept, places, hidden = joined.split([len(x) for x in parts])
            self._packings[batch] = kept, places, hidden
        return self._packings[batch]

    def offsets(self, lengths: tuple[int, ...]) -> torch.Tensor:
        """Where each sequence starts when they lie end to end, as varlen kernels want it."""
        if lengths not in self._offsets:
            starts = [0, *itertools.accumulate(lengths)]
            offsets = torch.tensor(starts, dtype=torch.int32, device="cpu")
            self._offsets[lengths] = upload(offsets, self._device)
        return self._offsets[lengths]
