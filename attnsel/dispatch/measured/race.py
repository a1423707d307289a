"""Timing the candidates on a real call, and dropping those that fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import torch

from attnsel.adapters import chunks
from attnsel.core import timing
from attnsel.core.errors import Rejection, one_line
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch.measured import store, trial
from attnsel.dispatch.measured.candidates import Candidate
from attnsel.dispatch.measured.store import Timing

_ROWS_TIMED = 2**18  # of all heads; more only repeats what a full GPU has already shown
_CPU_ROWS_TIMED = 2**12
_ROWS_CHECKED = 32
_CONTENDER = 1.3  # times the best of the first timings
_SECONDS_A_ROUND = 0.005
_SECONDS_BEYOND_NOISE = 0.1


def dropped(candidate: Candidate, failure: BaseException) -> Rejection:
    reason = f"it raised {one_line(failure)}"
    if isinstance(failure, trial.WrongResultError):
        reason = f"{failure}."
    elif isinstance(failure, torch.OutOfMemoryError):
        reason = "it ran out of memory."
    return Rejection(candidate.choice.backend, "trial", reason, "Run `attnsel doctor`.")


def _first_heads(inputs: Inputs) -> Inputs:
    query, key, value, mask = inputs[:4]
    group = query.shape[1] // key.shape[1]
    kv_heads = -(
        -(_CPU_ROWS_TIMED if query.is_cpu else _ROWS_TIMED) // (len(query) * query.shape[2] * group)
    )
    heads = slice(kv_heads * group)
    inputs = inputs.with_tensors(query[:, heads], key[:, :kv_heads], value[:, :kv_heads])
    return inputs if mask is None else inputs._replace(mask=mask[:, heads])


def _last_rows(inputs: Inputs, reading: Reading) -> torch.Tensor:
    """What the last queries of the last sample's first head should give."""
    padding, length = reading.padding, inputs.query.shape[2]
    mask = inputs.mask if padding is None else padding.mask
    parts = (None if x is None else x[-1:, :1].detach() for x in (*inputs[:3], mask))
    wide = torch.float32 if inputs.query.is_mps else torch.float64
    sample = Inputs._make((*parts, *inputs[4:])).to(wide)
    expected = chunks.run_rows(sample, range(max(0, length - _ROWS_CHECKED), length))
    if padding is None or padding.kept_rows is None:
        return expected
    return torch.where(padding.kept_rows[-1:, :, -_ROWS_CHECKED:], expected, 0.0)


class Race:
    """One kind of call. `timings` holds the candidates that are left, and `dropped` the rest."""

    def __init__(
        self, inputs: Inputs, reading: Reading, form: trial.Form, machine: Mapping[str, object]
    ) -> None:
        self._inputs, self._reading = _first_heads(inputs), reading
        self._form, self._machine = form, machine
        self._scale = inputs.query.shape[1] / self._inputs.query.shape[1]
        self.timings: dict[Candidate, Timing] = {}
        self.dropped: list[Rejection] = []
        self.timed_in_full: list[Candidate] = []
        """These have seen the real call's lengths."""

    @contextlib.contextmanager
    def _guarded(self, candidate: Candidate) -> Iterator[None]:
        with store.attempt(self._machine, candidate.label):
            try:
                yield
                timing.wait_for(self._form.device)
            except Exception as failure:
                try:
                    timing.wait_for(self._form.device)
                except RuntimeError:
                    raise store.DeviceLostError(
                        f"attnsel: {candidate.name} crashed the GPU while it was measured. "
                        "Run the program again, and it will be skipped."
                    ) from failure
                self.timings.pop(candidate, None)
                self.dropped.append(dropped(candidate, failure))

    def _call(self, candidate: Candidate) -> Callable[[], list[torch.Tensor]]:
        run = functools.partial(candidate.run, reading=self._reading)
        return functools.partial(trial.results, run, self._inputs, self._form.training)

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        return _last_rows(self._inputs, self._reading)

    def _first_timing(self, candidate: Candidate) -> Timing:
        rows = self._call(candidate)()[0][-1:, :1, -_ROWS_CHECKED:].clone()
        if not self._inputs.dropout_p and self._expected.isfinite().all():
            limit = 0.03 if candidate.backend.exact else 0.15
            trial.require_close(rows, self._expected, limit, "output on the model's own tensors")
        seconds = timing.seconds_per_call(self._call(candidate), 1, self._form.device)
        return Timing(seconds * self._scale, trial.planning_seconds(candidate, self._form))

    def _retime_contenders(self) -> None:
        # A call of microseconds is within the noise of one timing.
        bar = _CONTENDER * min(each.seconds for each in self.timings.values()) + 2e-4
        if bar > _SECONDS_BEYOND_NOISE * self._scale:
            return
        repeats = {
            each: max(
                1, round(_SECONDS_A_ROUND * self._scale / max(self.timings[each].seconds, 1e-5))
            )
            for each in self.timings
            if self.timings[each].seconds <= bar
        }
        rounds: dict[Candidate, list[float]] = {each: [] for each in repeats}
        for each in timing.in_turns(list(repeats)):
            if each in self.timings:
                with self._guarded(each):
                    seconds = timing.seconds_per_call(
                        self._call(each), repeats[each], self._form.device
                    )
                    rounds[each].append(seconds * self._scale)
        for each in self.timings.keys() & rounds.keys():
            self.timings[each] = self.timings[each]._replace(seconds=sorted(rounds[each])[1])

    def run(self, candidates: list[Candidate], stored: Mapping[str, Timing]) -> None:
        """Every candidate has its trial in every process, so the cache can only save time."""
        timing.wait_for(self._form.device)  # an earlier fault is not a candidate's
        timed = []
        for candidate in candidates:
            if crash := store.earlier_crash(self._machine, candidate.label, candidate.backend.name):
                self.dropped.append(crash)
                continue
            with self._guarded(candidate):
                trial.prove(candidate, self._form)
                known = stored.get(candidate.label)
                self.timings[candidate] = known or self._first_timing(candidate)
                timed += [] if known else [candidate]
        if timed and len(self.timings) > 1:  # stored ones too, which met another state of the card
            self._retime_contenders()
        self.timed_in_full = timed if self._scale == 1 else []
