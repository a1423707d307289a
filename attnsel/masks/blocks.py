"""A mask that is made of blocks: groups of query rows, each of which sees its own runs of keys."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attnsel.compat import state
from attnsel.core.call import Structure
from attnsel.core.spec import BlockSpec, BlocksSpec
from attnsel.masks.padding import upload
from attnsel.masks.summary import OTHER, SAME

MOST_BLOCKS = 256  # in all samples that differ
_MOST_STRETCHES = 1024  # a region of an image has a stretch in each of its lines
_FEWEST_ROWS = 4  # in the mean block. Any mask at all has blocks of one row.


@dataclass(frozen=True, eq=False)
class Stretches:
    """Consecutive rows that see the same keys, or of which each sees one key more."""

    spans: list[tuple[int, int, int, int]]
    """The sample, the first row, the end, and the key that the second row adds or SAME."""
    places: torch.Tensor
    """The first two of those, on the mask's device."""


def stretches_of(changes: torch.Tensor, device: torch.device) -> Stretches | None:
    """From a `Summary`'s changes, [B, Sq]. None if there are too many."""
    before = changes.roll(1, 1)  # a sample's first row is OTHER, and joins nothing
    continues = (before >= 0) & (changes == before + 1)
    goes_on = (changes >= 0) & continues.roll(-1, 1)
    is_step = continues | goes_on
    joins = continues | (is_step & (before == OTHER)) | ((changes == SAME) & ~is_step.roll(1, 1))
    starts = (~joins).nonzero()
    if len(starts) > min(_MOST_STRETCHES, changes.numel() // 2):
        return None
    rows, spans = changes.shape[1], []
    for (sample, start), (_, end) in itertools.pairwise([*starts.tolist(), (0, 0)]):
        end = end or rows
        spans.append(
            (sample, start, end, int(changes[sample, start + 1]) if end > start + 1 else SAME)
        )
    return Stretches(spans, upload(starts.T, device))


class Tokens:
    """Some of a sequence, in the order of these runs."""

    def __init__(self, runs: list[range], device: torch.device) -> None:
        self.runs: list[range] = []
        for run in filter(None, runs):
            touches = self.runs and self.runs[-1].stop == run.start
            self.runs.append(range(self.runs.pop().start, run.stop) if touches else run)
        self.count, self.is_view, self._device = sum(map(len, runs)), len(self.runs) < 2, device

    def indices(self) -> torch.Tensor:
        return torch.cat([torch.arange(x.start, x.stop, device="cpu") for x in self.runs])

    @cached_property
    def _on_device(self) -> torch.Tensor:
        with state.without_dispatch_modes():
            return upload(self.indices(), self._device)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [B, H, S, ...]. A copy lies as [B, S, H, ...]."""
        if self.is_view:
            return tensor.narrow(2, self.runs[0].start if self.runs else 0, self.count)
        return tensor.transpose(1, 2).index_select(1, self._on_device).transpose(1, 2)


class Block(NamedTuple):
    rows: Tokens
    keys: Tokens
    causal: bool
    """The last row sees all the keys, and each row before it one fewer."""

    @property
    def visible(self) -> int:
        rows = self.rows.count
        return rows * self.keys.count - self.causal * rows * (rows - 1) // 2

    @property
    def spec(self) -> BlockSpec:
        """Every kernel's `is_causal` suits a square, so a causal block is given more rows."""
        rows = self.keys.count if self.causal else self.rows.count
        views = (self.rows.is_view and rows == self.rows.count, self.keys.is_view)
        return BlockSpec(rows, self.keys.count, self.causal, *views)


def _row_order(blocks: list[Block], device: torch.device) -> Tokens:
    """Where each row lies, when the blocks' rows are joined."""
    runs = [run for each in blocks for run in each.rows.runs]
    ends = itertools.accumulate(map(len, runs))
    places = {run.start: range(end - len(run), end) for run, end in zip(runs, ends, strict=True)}
    return Tokens([places[start] for start in sorted(places)], device)


class Blocks(Structure):
    """Each sample's blocks, or one list if all samples agree. Every row is in one block."""

    def __init__(self, samples: list[list[Block]], keys: int, device: torch.device) -> None:
        self.samples, self.orders = samples, [_row_order(each, device) for each in samples]
        blocks = [block for each in samples for block in each]
        scores, specs = keys * sum(x.rows.count for x in blocks), [x.spec for x in blocks]
        visible = sum(each.visible for each in blocks) / scores
        work = sum(each.rows * each.keys / (1 + each.causal) for each in specs) / scores
        self.empty_rows = any(each.keys.count == 0 for each in blocks)
        self.form: BlocksSpec = BlocksSpec(
            tuple(dict.fromkeys(specs)), len(samples), len(blocks), visible, work
        )


def _runs_in(rows: torch.Tensor) -> list[tuple[range, ...]]:
    edges = F.pad(rows.char(), (1, 1)).diff(dim=1)
    places = edges.nonzero()[:, 1].view(-1, 2).split((edges == 1).sum(1).tolist())
    return [tuple(range(*run) for run in each.tolist()) for each in places]


def blocks_of(
    stretches: Stretches, first_rows: torch.Tensor, device: torch.device
) -> Blocks | None:
    """`first_rows` are bool [stretches, Sk], on the host. None if there are too many blocks."""
    groups: dict[int, dict[tuple[tuple[range, ...], int], list[range]]] = {}
    for (sample, start, end, added), runs in zip(
        stretches.spans, _runs_in(first_rows), strict=True
    ):
        rows_by_keys = groups.setdefault(sample, {})
        if added == SAME or not runs:  # a causal stretch may start with a row that sees nothing
            last = end if added == SAME else start + 1
            rows_by_keys.setdefault((runs, SAME), []).append(range(start, last))
        if added != SAME:
            keys = (*runs, range(added, added + end - start - 1))
            rows_by_keys[keys, start] = [range(start + (not runs), end)]
    found = list(groups.values())
    found = found[:1] if all(each == found[0] for each in found) else found
    length = stretches.spans[-1][2]
    if sum(map(len, found)) > min(MOST_BLOCKS, len(found) * length // _FEWEST_ROWS):
        return None
    samples = [
        [
            Block(Tokens(rows, device), Tokens(list(keys), device), start != SAME)
            for (keys, start), rows in each.items()
        ]
        for each in found
    ]
    return Blocks(samples, first_rows.shape[1], device)
