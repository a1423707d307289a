"""Runs of keys as blocks: rows and the keys that they see, which make an ordinary call."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnsel.core.spec import BlockShape, BlockSpec, BlocksSpec
from attnsel.masks.groups import Edges, Group
from attnsel.masks.tokens import Tokens

_BAND_ROWS = 1024  # of a block that needs a mask
_SMALL = 2**20  # scores in a block whose launch costs more than a copy of its tokens
_MOST_REPEATS = 2  # of all the keys, in the copy for a varlen kernel


class Block(NamedTuple):
    rows: list[range]
    keys: list[range]
    shape: BlockShape = "full"
    band: Group | None = None
    """What its rows see, unless that is all its keys."""

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), sum(map(len, self.keys))

    def mask(self, device: torch.device) -> torch.Tensor:
        """Bool [rows, keys]."""
        assert self.band is not None
        keys = torch.cat([torch.arange(x.start, x.stop, device=device) for x in self.keys])
        shifted = (keys, keys - torch.arange(len(self.band.rows), device=device)[:, None])
        edges = zip(self.band.edges, self.band.slides, strict=True)
        return functools.reduce(
            torch.logical_xor, (shifted[slide] >= edge for edge, slide in edges)
        )


def _blocks_in(groups: list[Group], keys: int) -> Iterator[Block]:
    rows_by_edges: dict[Edges, list[range]] = defaultdict(list)
    for group in groups:
        rows = group.rows
        if not any(group.slides):
            rows_by_edges[group.edges].append(rows)
        elif group.slides[-1] and not any(group.slides[:-1]):
            yield Block([rows], group.all_keys, "causal", group)
        elif group.visible <= 2 * keys:  # such as padded tokens that each see only themselves
            for row in rows:
                rows_by_edges[group.edges_at(row)].append(range(row, row + 1))
        else:
            for part in (
                group.part(rows[i : i + _BAND_ROWS]) for i in range(0, len(rows), _BAND_ROWS)
            ):
                yield Block(
                    [part.rows], part.all_keys, "band" if any(part.slides) else "full", part
                )
    for edges, own in rows_by_edges.items():
        yield Block(own, list(map(range, edges[::2], edges[1::2])))


class Batch:
    """Blocks of one size, which run as one call."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self.first = blocks[0]
        self.rows = Tokens([run for each in blocks for run in each.rows], device)
        self.keys = Tokens([run for each in blocks for run in each.keys], device)
        views = (each.is_view and len(blocks) == 1 for each in (self.rows, self.keys))
        self.spec = BlockSpec(*self.first.sizes, self.first.shape, len(blocks), *views)


def _batches(blocks: list[Block], device: torch.device) -> list[Batch]:
    alike: dict[object, list[Block]] = defaultdict(list)
    for index, block in enumerate(blocks):
        rows, keys = block.sizes
        is_plain = block.shape == "full" or (block.shape == "causal" and rows == keys)
        alike[(rows, keys, block.shape) if is_plain and rows * keys <= _SMALL else index].append(
            block
        )
    return [Batch(each, device) for each in alike.values()]


def _packing(blocks: list[Block], keys: int) -> BlockShape | None:
    """A varlen kernel takes one shape for all its sequences. One row fits either."""
    shapes = {each.shape for each in blocks if each.keys and each.sizes[0] > 1} or {"full"}
    copied = sum(each.sizes[1] for each in blocks)
    fits = len(shapes) == 1 and "band" not in shapes and 0 < copied <= _MOST_REPEATS * keys
    return shapes.pop() if fits and len(blocks) > 1 else None


class Blocks:
    """Each sample's, or one list if all samples agree. Every row is in one block."""

    def __init__(self, samples: list[list[Group]], keys: int, device: torch.device) -> None:
        self.samples = [
            sorted(_blocks_in(each, keys), key=lambda block: block.rows[0].start)
            for each in samples
        ]
        self.batches = [_batches(each, device) for each in self.samples]
        self.orders = [Tokens.undoing([x.rows for x in each]) for each in self.batches]
        groups, blocks = (list(itertools.chain(*each)) for each in (samples, self.samples))
        specs = [batch.spec for each in self.batches for batch in each]
        scores = keys * sum(len(each.rows) for each in groups)
        self.form = BlocksSpec(
            kinds=tuple(dict.fromkeys(specs)),
            samples=len(samples),
            blocks=len(blocks),
            calls=len(specs),
            runs=max(len(each.edges) for each in groups) // 2,
            packing=_packing(blocks, keys * len(samples)),
            visible=sum(each.visible for each in groups) / scores,
            work=sum(each.count * each.scores for each in specs) / scores,
        )
