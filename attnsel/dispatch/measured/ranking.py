"""Picking among timed candidates, when some must first plan each new length."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from attnsel.core.errors import Rejection
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch.measured.candidates import Candidate
from attnsel.dispatch.measured.store import Timing
from attnsel.dispatch.select import Choice

_CATCHING_SECONDS = 1e-4


class Usage:
    """How often each shape has come. A call split by sample has several."""

    def __init__(self, first_guess: float) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._typical = first_guess

    def calls_to_come(self, shape: Hashable) -> float:
        """What a typical shape would have left. One that outlives that may last as long again."""
        own = self._calls[shape]
        return self._typical - own + 1 if own <= self._typical else own

    def add(self, shapes: set[Hashable]) -> None:
        if self._calls and not self._calls.keys() >= shapes:
            # Not the mean: the longest caption of a batch may have one length in every call.
            self._typical = statistics.median_low(self._calls.values())
        self._calls.update(shapes)


def _shapes(inputs: Inputs, reading: Reading, whole: bool) -> set[Hashable]:
    """What the kernel is given: the call as it came, or its kept keys."""
    if whole or reading.padding is None:
        return {(inputs.query.shape, inputs.key.shape)}
    return {(inputs.query.shape, count) for count in reading.padding.counts}


class Ranking:
    def __init__(
        self,
        title: str,
        timings: dict[Candidate, Timing],
        skipped: Iterable[Rejection],
        may_let_go: bool = False,
    ) -> None:
        """With `may_let_go`, a layer that runs on `sdpa` need not be caught at all."""
        self._head_start = _CATCHING_SECONDS if may_let_go else 0.0
        self._title, self._skipped = title, tuple(dict.fromkeys(skipped))
        self._timings = timings
        self._timings = {each: timings[each] for each in sorted(timings, key=self._seconds)}
        self._planned: set[tuple[Candidate, Hashable]] = set()
        # A model's shape tends to stay, and the lengths of its captions to change.
        self._usage = {True: Usage(math.inf), False: Usage(1)}
        self._choices: dict[Choice, Choice] = {}

    def _seconds(self, candidate: Candidate) -> float:
        saved = self._head_start if candidate.choice.backend == "sdpa" else 0.0
        return self._timings[candidate].seconds - saved

    @property
    def fastest(self) -> Candidate | None:
        return next(iter(self._timings), None)

    def reported(self, choice: Choice) -> Choice:
        """`choice`, with this ranking's timings and rejections."""
        if choice not in self._choices:
            times = [f"{c.name} {1e3 * each.seconds:.3g}" for c, each in self._timings.items()]
            measured = f"{self._title}: {', '.join(times)} ms" if times else ""
            self._choices[choice] = replace(choice, skipped=self._skipped, measured=measured)
        return self._choices[choice]

    def _cost(self, candidate: Candidate, inputs: Inputs, reading: Reading) -> float:
        seconds, planning = self._seconds(candidate), self._timings[candidate].planning
        whole = candidate.way == "mask"
        for shape in _shapes(inputs, reading, whole) if planning else ():
            if (candidate, shape) not in self._planned:
                seconds += planning / self._usage[whole].calls_to_come(shape)
        return seconds

    def count(self, inputs: Inputs, reading: Reading) -> None:
        for whole, usage in self._usage.items():
            usage.add(_shapes(inputs, reading, whole))

    def in_order(self, inputs: Inputs, reading: Reading) -> list[Candidate]:
        """The cheapest candidate for this call first."""
        return sorted(self._timings, key=lambda each: self._cost(each, inputs, reading))

    def note_run(self, candidate: Candidate, inputs: Inputs, reading: Reading) -> None:
        if candidate in self._timings and self._timings[candidate].planning:
            shapes = _shapes(inputs, reading, candidate.way == "mask")
            self._planned.update((candidate, shape) for shape in shapes)

    def drop(self, candidate: Candidate, reason: Rejection) -> None:
        self._timings = {each: time for each, time in self._timings.items() if each != candidate}
        self._skipped, self._choices = (*self._skipped, reason), {}
