"""What ran where, and why not the others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from attnsel.core.budget import UNLIMITED
from attnsel.core.errors import Rejection
from attnsel.core.text import family, table
from attnsel.dispatch.gain import gain_of
from attnsel.dispatch.record import IDLE, Record
from attnsel.dispatch.tally import Totals

_MASKS_SHOWN = 8
_Totals = dict[str, dict[str, Totals]]  # by layer, and then by backend


def _calls(records: Iterable[Record]) -> dict[str, int]:
    return dict(sum((record.calls.by_backend() for record in records), Counter[str]()))


def _not_routed(record: Record) -> list[str]:
    return [*record.not_routed, *[f"{IDLE}, in compiled code"] * record.idle_when_compiled]


def _checked_cells(layers: dict[str, Record], totals: _Totals, backend: str) -> list[str]:
    found = [totals[name][backend] for name in layers if backend in totals[name]]
    if not found:
        return ["", ""]
    choices = (c for record in layers.values() for c in list(record.calls) if c.backend == backend)
    budget = max((each.max_error or 0 for each in choices), default=0)
    error = f"{_largest(found):.3f}" + f" of {budget:g}" * (0 < budget < UNLIMITED)
    return [error, str(sum(each.redone for each in found))]


def _largest(totals: Iterable[Totals]) -> float:
    return max((each.error for each in totals), key=lambda error: (math.isnan(error), error))


def _sparse_lines(layers: dict[str, Record], totals: _Totals) -> Iterator[str]:
    used = {name: each["sparse"] for name, each in totals.items() if "sparse" in each}
    rows = [[name, f"{each.density or 0:.2f}", f"{each.error:.3f}"] for name, each in used.items()]
    if rows:
        yield table(["Sparse layer", "Mean density", "Largest estimated error"], rows)
    if any(layers[name].lacks_progress for name in used):
        yield "Sparsity started at once, since the run's progress is unknown. Pass it to Sparse."


def _table_of(layers: dict[str, Record], totals: _Totals) -> str:
    """One row for each backend in each family of layers."""
    names: dict[tuple[str, str, str], set[str]] = {}
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, record in layers.items():
        group = family(name)
        rows = Counter[tuple[str, str, str]]()
        for choice, count in list(record.calls.items()):
            rows[group, choice.backend, choice.source] += count
        for how, count in list(record.not_routed.items()):
            rows[group, "not routed", how] = count
        if record.idle_when_compiled:
            rows[group, "not routed", f"{IDLE}, in compiled code"] = 0
        if record.left_to_torch_when_compiled:
            rows[group, "sdpa", "left to torch, in compiled code"] = 0
        for row, count in (rows or {(group, "-", "no call yet"): 0}).items():
            names.setdefault(row, set()).add(name)
            counts[row] += count
    checked = ["Error", "Heads redone"] * any(totals.values())
    return table(
        ["Layers", "Backend", "Calls", "Kernel", *checked],
        [
            [
                min(each) if len(each) == 1 else f"{row[0]} ({len(each)})",
                row[1],
                counts[row] or "-",  # what was not counted gets no number
                row[2],
                *(_checked_cells({n: layers[n] for n in each}, totals, row[1]) if checked else ()),
            ]
            for row, each in names.items()
        ],
    )


class Report:
    """A snapshot of a model's attention calls since its backend was set. Print it."""

    def __init__(self, layers: dict[str, Record]) -> None:
        gain = gain_of(layers.values())
        self.summary: str = str(gain) if layers else "No backend is set on this model."
        """One line: what runs, and what it gained."""
        self.speedup: float | None = gain.speedup
        """Of the timed calls, over torch's default."""
        self.seconds_saved: float = gain.seconds_saved
        """In each pass of the model, estimated from those timings."""
        self.not_routed: dict[str, list[str]] = {
            name: found for name, record in layers.items() if (found := _not_routed(record))
        }
        """For each layer whose attention went past attnsel, how."""
        self.kernels: dict[str, list[str]] = {
            name: list(dict.fromkeys(each.source for each in list(record.calls)))
            for name, record in layers.items()
        }
        """For each layer, the kernels that the table names."""
        self.calls: dict[str, int] = _calls(layers.values())
        """Calls for each backend."""
        self.layers: dict[str, dict[str, int]] = {n: _calls([r]) for n, r in layers.items()}
        """The same for each layer."""
        skipped = (each for r in layers.values() for c in list(r.calls) for each in c.skipped)
        self.skipped: list[Rejection] = list(dict.fromkeys(skipped))
        """Why backends earlier in the list, or candidates of `auto` and `fast`, did not run."""
        self.retries: dict[str, int] = {n: r.retries for n, r in layers.items() if r.retries}
        """For each layer, the calls that were not finite and ran again on fp32."""
        totals = {
            name: {backend: tally.totals() for backend, tally in list(record.tallies.items())}
            for name, record in layers.items()
        }
        self.errors: dict[str, float] = {n: _largest(t.values()) for n, t in totals.items() if t}
        """For each layer, the largest estimated error of any lossy head, after mending."""
        redone = {n: sum(each.redone for each in t.values()) for n, t in totals.items()}
        self.redone: dict[str, int] = {name: count for name, count in redone.items() if count}
        """For each layer, the heads that were computed exactly because of the budget."""
        self.reused: dict[str, int] = {
            n: r.recomputes[""] for n, r in layers.items() if r.recomputes[""]
        }
        """For each layer, the recomputes that ran no kernel, since their output was kept."""
        self._recomputes = sum((Counter(r.recomputes) for r in layers.values()), Counter[str]())
        dense: Counter[str] = Counter()
        for choice, count in (each for r in layers.values() for each in list(r.calls.items())):
            dense[choice.why_dense] += count
        self._sparsity = [f"Dense calls, since {why}: {n}" for why, n in dense.items() if why]
        self._sparsity[:0] = _sparse_lines(layers, totals)
        self._failed_retries = sum(record.failed_retries for record in layers.values())
        measured = (c.measured for r in layers.values() for c in list(r.calls) if c.measured)
        self._measured = list(dict.fromkeys(measured))
        masks = (c.mask for r in layers.values() for c in list(r.calls) if c.mask)
        self._masks = [f"Mask: {each}" for each in dict.fromkeys(masks)][-_MASKS_SHOWN:]
        self._table = [_table_of(layers, totals)] if layers else []

    def __repr__(self) -> str:
        measured = (f"Measured {line}" for line in self._measured)
        skipped = (f"Skipped {each.backend}: {each.reason}" for each in self.skipped)
        lines = [self.summary, *self._table, *self._sparsity, *self._masks, *measured, *skipped]
        lines += [f"Heads redone exactly: {name} ({count})" for name, count in self.redone.items()]
        for why, count in self._recomputes.items():
            what = f"Recomputed, since {why}" if why else "Recomputes that reused their output"
            lines.append(f"{what}: {count}")
        lines += [f"Retried in fp32: {name} ({count})" for name, count in self.retries.items()]
        if self._failed_retries:
            lines.append(f"Still not finite after the retry: {self._failed_retries}")
        return "\n".join(lines)
