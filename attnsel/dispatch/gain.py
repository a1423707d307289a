"""What attnsel gained over torch's default, from the timings of autotuning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from attnsel.core.errors import listed
from attnsel.core.spec import TRAINING_COST
from attnsel.dispatch.keeping.worth import SECONDS_OF_WORK, UNMEASURED
from attnsel.dispatch.record import Record

_LEAST_GAIN = 1.03  # within the noise of a timing
# A training call is timed as a forward and a backward. A checkpoint runs a second forward, and
# counts it as a call.
_FORWARD, _CHECKPOINTED = 1 / TRAINING_COST, (TRAINING_COST + 1) / TRAINING_COST / 2


class Gain(NamedTuple):
    backends: list[str]
    passes: float
    """Of the model, as the layers that take most of the time have seen them."""
    speedup: float | None
    """Of the calls that were timed, over torch's default. None if none was."""
    seconds_saved: float
    """In each pass."""

    def __str__(self) -> str:
        if not self.backends:
            return "No attention call has been routed."
        runs = f"Attention runs on {listed(self.backends)}"
        if self.speedup is None and self.backends != ["sdpa"]:
            return f"{runs}. Only auto, fast and fast_train time it against torch's default."
        if self.speedup is None or self.speedup < _LEAST_GAIN:
            return f"{runs}, with no gain here over torch's default."
        saved = float(f"{1e3 * self.seconds_saved:.2g}")
        return (
            f"{runs}, {self.speedup:.2f} times as fast as torch's default. "
            f"That saves about {saved:g} ms in each pass of the model."
        )


def _reuses(record: Record) -> float:
    """At the rate of the later passes, since the first one only measures whether to keep."""
    counts = record.recomputes
    return counts[""] and counts[""] * counts.total() / (counts.total() - counts[UNMEASURED])


def gain_of(records: Iterable[Record]) -> Gain:
    ours = theirs = 0.0
    calls, weights = Counter[str](), Counter[float]()
    for record in (each for each in records if each.calls):
        counts, (own, default) = record.calls.by_backend(), record.calls.seconds()
        share = _CHECKPOINTED if record.is_checkpointed else 1.0
        spared = max(own * _FORWARD / counts.total() - SECONDS_OF_WORK, 0) * _reuses(record)
        ours, theirs = ours + own * share - spared, theirs + default * share
        calls += counts
        weights[counts.total() / (1 + record.is_checkpointed)] += default or 1e-12  # type: ignore[assignment]
    passes = max(weights, key=weights.__getitem__, default=0)
    backends = [name for name, _ in calls.most_common()]
    return Gain(backends, passes, theirs / ours if ours else None, (theirs - ours) / (passes or 1))
