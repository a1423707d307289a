"""Groups of query rows, each with its runs of keys. These are plain numbers, with no tensor."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Edges = tuple[int, ...]
"""Where each of a row's runs of keys starts and stops, in rising order."""
FAR = 2**40


class Group(NamedTuple):
    """Consecutive rows. From one to the next, each edge stays, or slides on by one key."""

    rows: range
    edges: Edges
    """Of the first row."""
    slides: tuple[int, ...]
    """0 or 1 for each edge."""

    @classmethod
    def fixed(cls, rows: range, edges: Edges) -> Group:
        return cls(rows, edges, (0,) * len(edges))

    def edges_at(self, row: int) -> Edges:
        steps = row - self.rows.start
        return tuple(e + steps * slide for e, slide in zip(self.edges, self.slides, strict=True))

    def part(self, rows: range) -> Group:
        edges = self.edges_at(rows.start)
        return Group(rows, edges, self.slides) if len(rows) > 1 else Group.fixed(rows, edges)

    def moved(self, rows: int, keys: int) -> Group:
        own = range(self.rows.start + rows, self.rows.stop + rows)
        return Group(own, tuple(edge + keys for edge in self.edges), self.slides)

    @property
    def visible(self) -> int:
        """Its scores that are not hidden."""
        ends = (self.edges, self.edges_at(self.rows[-1]))
        return sum(sum(each[1::2]) - sum(each[::2]) for each in ends) * len(self.rows) // 2

    @property
    def all_keys(self) -> list[range]:
        """Those that any of its rows sees."""
        stops, runs = self.edges_at(self.rows[-1])[1::2], list[range]()
        for start, stop in zip(self.edges[::2], stops, strict=True):
            runs.append(range(max(start, runs[-1].stop if runs else 0), stop))
        return runs


def _continued(group: Group, edges: Edges, stop: int) -> Group | None:
    """With the next row, which has these edges, and as many rows up to `stop` as can follow."""
    last = group.edges_at(group.rows[-1])
    slides = tuple(new - old for old, new in zip(last, edges, strict=False))
    fits = slides == group.slides if len(group.rows) > 1 else set(slides) <= {0, 1}
    if len(edges) != len(last) or not fits:
        return None
    for (edge, slide), (next_edge, next_slide) in itertools.pairwise(
        zip(edges, slides, strict=True)
    ):
        if slide > next_slide:  # they would meet
            stop = min(stop, group.rows.stop + next_edge - edge)
    return Group(range(group.rows.start, stop), group.edges, slides)


def _grouped(
    rows: range, turns: Iterable[int], edges_at: Callable[[int, list[Group]], Edges], most: int
) -> list[Group] | None:
    """Every row but the `turns` goes on as the two before it did. None past `most` groups."""
    stops, groups, row = sorted({*turns, rows.stop}), list[Group](), rows.start
    while row < rows.stop:
        edges, stop = edges_at(row, groups), stops[bisect.bisect_right(stops, row)]
        if groups and (longer := _continued(groups[-1], edges, stop)):
            groups[-1] = longer
        elif len(groups) < most:
            groups.append(Group.fixed(range(row, row + 1), edges))
        else:
            return None
        row = groups[-1].rows.stop
    return groups


def from_breaks(breaks: dict[int, set[int]], rows: int, most: int) -> list[Group] | None:
    """The rows that `attnsel.masks.breaks` describes."""

    def edges_at(row: int, groups: list[Group]) -> Edges:
        last, before = (
            next((each.edges_at(r) for each in groups[-2:] if r in each.rows), ())
            for r in (row - 1, row - 2)
        )
        expected = set(last) ^ {edge + 1 for edge in set(last) ^ set(before)}
        return tuple(sorted(expected ^ breaks.get(row, set())))

    return _grouped(range(rows), breaks, edges_at, most)


def _clipped_row(group: Group, lowest: int, highest: int, row: int, _: object) -> Edges:
    edges = [min(max(edge, row + lowest), row + highest + 1) for edge in group.edges_at(row)]
    runs = zip(edges[::2], edges[1::2], strict=True)
    return tuple(edge for run in runs if run[0] < run[1] for edge in run)


def clipped(groups: Iterable[Group], lowest: int = -FAR, highest: int = FAR) -> Iterator[Group]:
    """Row i keeps only the keys from i + lowest to i + highest."""
    for group in groups:
        meetings = itertools.product(group.edges, (lowest, highest), (-1, 0, 1))
        turns = (edge - bound + near for edge, bound, near in meetings)
        edges_at = functools.partial(_clipped_row, group, lowest, highest)
        yield from _grouped(group.rows, turns, edges_at, FAR) or ()


def window(queries: int, keys: int, lowest: int = -FAR, highest: int = FAR) -> list[Group]:
    """Without bounds, every query sees every key. `highest=0` is SDPA's `is_causal`."""
    return list(clipped([Group.fixed(range(queries), (0, keys))], lowest, highest))


def is_window(groups: list[Group], keys: int, highest: int) -> bool:
    """Whether each row i sees just the keys up to i + highest."""
    ends = ((each, row) for each in groups for row in (each.rows[0], each.rows[-1]))
    return all(each.edges_at(row) == (0, min(row + highest + 1, keys)) for each, row in ends)
