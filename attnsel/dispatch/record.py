"""What ran where, and why not the others."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from attnsel.core.errors import Rejection
from attnsel.core.text import table
from attnsel.dispatch.select import Choice


@dataclass(slots=True)
class Record:
    """One layer's calls."""

    choices: defaultdict[Choice, int] = field(default_factory=lambda: defaultdict(int))
    total: int = 0
    bypasses: int = 0
    """Forward passes that made no SDPA call."""
    retries: int = 0
    failed_retries: int = 0

    def add(self, choice: Choice, calls: int = 1) -> None:
        self.choices[choice] += calls
        self.total += calls


def family(layer_name: str) -> str:
    """blocks.*.attn for blocks.7.attn."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", layer_name)


def _calls(records: Iterable[Record]) -> dict[str, int]:
    calls: Counter[str] = Counter()
    for record in records:
        for choice, count in list(record.choices.items()):
            calls[choice.backend] += count
    return dict(calls)


def _table_of(layers: dict[str, Record]) -> str:
    """One row for each backend in each family of layers."""
    names: dict[tuple[str, str, str], set[str]] = {}
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, record in layers.items():
        group = family(name)
        rows = Counter[tuple[str, str, str]]()
        for choice, count in list(record.choices.items()):
            rows[group, choice.backend, choice.kernel.source if choice.kernel else ""] += count
        if record.bypasses:
            rows[group, "not routed", "ran without calling SDPA"] = record.bypasses
        for row, count in (rows or {(group, "-", "no call yet"): 0}).items():
            names.setdefault(row, set()).add(name)
            counts[row] += count
    return table(
        ["Layers", "Backend", "Calls", "Kernel"],
        [
            [
                min(each) if len(each) == 1 else f"{row[0]} ({len(each)})",
                row[1],
                counts[row],
                row[2],
            ]
            for row, each in names.items()
        ],
    )


class Report:
    """A snapshot of a model's attention calls since its backend was set. Print it."""

    def __init__(self, layers: dict[str, Record]) -> None:
        self.calls: dict[str, int] = _calls(layers.values())
        """Calls for each backend."""
        self.layers: dict[str, dict[str, int]] = {n: _calls([r]) for n, r in layers.items()}
        """The same for each layer."""
        skipped = (each for r in layers.values() for c in list(r.choices) for each in c.skipped)
        self.skipped: list[Rejection] = list(dict.fromkeys(skipped))
        """Why backends earlier in the list, or candidates of `auto` and `fast`, did not run."""
        self.retries: dict[str, int] = {n: r.retries for n, r in layers.items() if r.retries}
        """For each layer, the calls that were not finite and ran again on fp32."""
        self._failed_retries = sum(record.failed_retries for record in layers.values())
        measured = (c.measured for r in layers.values() for c in list(r.choices) if c.measured)
        self._measured = list(dict.fromkeys(measured))
        self._table = _table_of(layers) if layers else "No backend is set on this model."

    def __repr__(self) -> str:
        measured = (f"Measured {line}" for line in self._measured)
        skipped = (f"Skipped {each.backend}: {each.reason}" for each in self.skipped)
        lines = [self._table, *measured, *skipped]
        lines += [f"Retried in fp32: {name} ({count})" for name, count in self.retries.items()]
        if self._failed_retries:
            lines.append(f"Still not finite after the retry: {self._failed_retries}")
        return "\n".join(lines)
