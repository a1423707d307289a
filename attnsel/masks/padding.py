"""Runs of keys that are only padding, as a key mask and as the places of the kept keys."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import torch

from attnsel.compat import state
from attnsel.core.spec import MaskKind, MaskSpec, PaddingSpec
from attnsel.masks.groups import Edges, Group


def nearest_power_of_two(size: float) -> int:
    return 1 << round(math.log2(size))


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy for use on the current stream, made without waiting for the GPU."""
    is_queued = device.type == "cuda" and not state.is_transforming()
    # A later call may save it for backward, and a recompute finds it already made.
    with torch.inference_mode(False), state.without_dispatch_modes():
        source = tensor.pin_memory() if is_queued else tensor
        return source.to(device, non_blocking=is_queued, copy=True)


class Padding:
    def __init__(self, keys: torch.Tensor, rows: torch.Tensor, device: torch.device) -> None:
        """`keys` [B or 1, Sk] is a bool CPU tensor of what is kept.

        `rows` [B or 1, Sq or 1] holds 0 for a query that sees no key, 1 for one that sees the
        first key alone, and 2 for one that sees all that are kept.
        """
        self.hides_rows = bool((rows < 2).any())
        # No kernel is given an empty set of keys. Such a sample's rows are all replaced anyway.
        keys = keys.clone()
        keys[:, 0] |= ~keys.any(1)
        self._keys = keys[:1] if torch.equal(keys[1:], keys[:-1]) else keys
        self._rows, self._device = rows, device
        self._indices: dict[int, tuple[torch.Tensor, ...]] = {}
        self._offsets: dict[tuple[int, ...], torch.Tensor] = {}
        self.counts: tuple[int, ...] = tuple(map(int, self._keys.sum(1)))
        """Kept keys for each sample, or one count if all samples keep the same keys."""
        firsts = tuple(map(int, self._keys.byte().argmax(1)))
        spans = zip(self._keys, firsts, self.counts, strict=True)
        holes = not all(keys[first : first + count].all() for keys, first, count in spans)
        self.starts = None if holes else firsts
        """Each sample's first kept key, if none has a hole."""
        self.kind: MaskKind = "padding" if min(self.counts) < keys.shape[1] else "none"
        share = nearest_power_of_two(self._keys.numel() / sum(self.counts))
        form = PaddingSpec(len(self.counts), holes, share)
        self.form: MaskSpec = MaskSpec(
            self.kind, (len(self.counts), 1, 1, keys.shape[1]), torch.bool, padding=form
        )

    @cached_property
    def tensor(self) -> torch.Tensor:
        """The kept keys: bool [B or 1, 1, 1, Sk]."""
        with state.without_dispatch_modes():
            return upload(self._keys[:, None, None], self._device)

    @cached_property
    def row_kinds(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Bools [B or 1, 1, Sq or 1, 1]: the ordinary queries, and any that see the first key."""
        with state.without_dispatch_modes():
            rows = self._rows[:, None, :, None]
            first_only = upload(rows == 1, self._device) if (rows == 1).any() else None
            return upload(rows == 2, self._device), first_only

    def indices(self, batch: int) -> tuple[torch.Tensor, ...]:
        """Among all B * Sk keys: the kept ones, each one's place among those, and the hidden."""
        if batch not in self._indices:
            with state.without_dispatch_modes():
                keys = self._keys.expand(batch, -1).flatten()
                places = (keys.cumsum(0) - 1).clamp_min(0)
                parts = (keys.nonzero()[:, 0], places, (~keys).nonzero()[:, 0])
                together = upload(torch.cat(parts), self._device)
                self._indices[batch] = together.split([len(part) for part in parts])
        return self._indices[batch]

    def cu_seqlens(self, lengths: tuple[int, ...]) -> torch.Tensor:
        """Where each sequence starts when they lie end to end, as varlen kernels want it."""
        if lengths not in self._offsets:
            with state.without_dispatch_modes():
                starts = [0, *itertools.accumulate(lengths)]
                offsets = torch.tensor(starts, dtype=torch.int32, device="cpu")
                self._offsets[lengths] = upload(offsets, self._device)
        return self._offsets[lengths]


def _bools(edges: Edges, keys: int) -> torch.Tensor:
    turns = torch.zeros(keys + 1, dtype=torch.int32, device="cpu")
    turns[list(edges)] = 1
    return turns.cumsum(0)[:keys] % 2 == 1


def padding_in(samples: list[list[Group]], keys: int, device: torch.device) -> Padding | None:
    """If each sample's rows see the same keys, or none, or only the first."""
    kept, kinds, queries = [], [], samples[0][-1].rows.stop
    for groups in samples:
        if any(any(each.slides) and len(each.rows) > 2 for each in groups):
            return None
        parts = [
            (each.edges_at(rows.start), len(rows))
            for each in groups
            for rows in ([range(r, r + 1) for r in each.rows] if any(each.slides) else [each.rows])
        ]
        most = max((edges for edges, _ in parts), key=lambda x: sum(x[1::2]) - sum(x[::2]))
        meanings = {(0, 1): 1, most: 2, (): 0} if most[:1] == (0,) else {most: 2, (): 0}
        if any(edges not in meanings for edges, _ in parts):
            return None
        kept.append(most)
        kinds.append([(meanings[edges], count) for edges, count in parts])
    rows = torch.full((len(samples), 1), 2, device="cpu")
    if any(kind < 2 for each in kinds for kind, _ in each):
        flat = torch.tensor([part for each in kinds for part in each], device="cpu")
        rows = flat[:, 0].repeat_interleave(flat[:, 1]).view(-1, queries)
    return Padding(torch.stack([_bools(each, keys) for each in kept]), rows, device)
