"""Checking and timing the candidates on a real call, and dropping those that fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from attnsel.adapters.transforms import split
from attnsel.core.advice.messages import one_line
from attnsel.core.budget import UNLIMITED
from attnsel.core.call import Call
from attnsel.core.errors import Rejection
from attnsel.core.spec import CallSpec
from attnsel.planning.autotune import cache, timing, verify
from attnsel.planning.candidates import Candidate, is_out_of_memory
from attnsel.planning.describe import compute_dtype

_ROWS_TIMED = 2**18  # of all heads; more only repeats what a full GPU has already shown
_CPU_ROWS_TIMED = 2**12
_ROWS_CHECKED = 32
_CLOSE = 1.3  # times the best of the first timings
_SECONDS_A_ROUND = 0.005
_SECONDS_BEYOND_NOISE = 0.1


def _first_heads(call: Call) -> Call:
    batch, heads, queries, _ = call.query.shape
    rows_of_a_kv_head = batch * queries * heads // call.key.shape[1]
    wanted = _CPU_ROWS_TIMED if call.query.is_cpu else _ROWS_TIMED
    return split.part(call, split.HEADS, 0, -(-wanted // rows_of_a_kv_head))


def _reason(failure: Exception) -> str:
    if isinstance(failure, verify.WrongResultError):
        return f"{failure}."
    return (
        "it ran out of memory." if is_out_of_memory(failure) else f"it raised {one_line(failure)}"
    )


class Benchmark:
    """One kind of call. `seconds` holds the candidates that are left, and `dropped` the rest."""

    def __init__(self, call: Call, spec: CallSpec, machine: Mapping[str, object]) -> None:
        with torch.enable_grad():  # a learned mask stays one
            part = _first_heads(call)
            self._part = part.with_tensors(*(x.to(compute_dtype(spec)) for x in part.tensors))
        # Without dropout. Putting the random state back would make other threads draw twice.
        self._options = verify.options_of(spec)
        self._spec, self._machine = spec, machine
        self._scale = call.query.shape[1] / self._part.query.shape[1]
        self._calls: dict[Candidate, Callable[[], list[torch.Tensor]]] = {}
        self.seconds: dict[Candidate, float] = {}
        self.dropped: list[Rejection] = []
        self.ran_out_of_memory = False

    @contextlib.contextmanager
    def _guarded(self, candidate: Candidate) -> Iterator[None]:
        with cache.attempt(self._machine, candidate.label):
            try:
                yield
                timing.wait_for(self._spec.device)
            except Exception as failure:
                try:
                    timing.wait_for(self._spec.device)
                except RuntimeError:
                    raise cache.DeviceLostError(
                        f"attnsel: {candidate.name} crashed the GPU while it was measured. "
                        "Run the program again, and it will be skipped."
                    ) from failure
                self.seconds.pop(candidate, None)
                self.ran_out_of_memory |= is_out_of_memory(failure)
                name, fix = candidate.backend.name, "Run `attnsel doctor`."
                self.dropped.append(Rejection(name, "trial", _reason(failure), fix))

    def _call(self, candidate: Candidate) -> Callable[[], list[torch.Tensor]]:
        if candidate not in self._calls:
            call, training = self._part, self._spec.training
            # With its check, but redoing nothing: other layers of this kind have other heads.
            timed = replace(candidate, max_error=candidate.max_error and UNLIMITED)
            run = verify.runner(timed, call, self._options, training)
            self._calls[candidate] = functools.partial(verify.results, run, call, training)
        return self._calls[candidate]

    @functools.cached_property
    def _expected(self) -> torch.Tensor:
        """What the last queries of the last sample's first head should give."""
        batch, _, queries, _ = self._part.query.shape
        rows = torch.arange(max(0, queries - _ROWS_CHECKED), queries, device=self._spec.device)
        with torch.no_grad():
            head = split.part(self._part, split.HEADS, 0, 1)
            head = verify.only_rows(head, rows, self._spec.causal)
            sample = split.part(head, split.BATCH, batch - 1, batch)
            return verify.reference(sample, self._spec.scale)[:, :1]

    def _time(self, candidate: Candidate, repeats: int) -> float:
        on_gpu_alone = self._spec.is_timed_on_gpu_alone
        timer = timing.gpu_seconds_per_call if on_gpu_alone else timing.seconds_per_call
        return timer(self._call(candidate), repeats, self._spec.device) * self._scale

    def _check(self, candidate: Candidate) -> None:
        """A lossy candidate is checked in every call instead."""
        rows = self._call(candidate)()[0][-1:, :1, -_ROWS_CHECKED:].clone()
        if candidate.backend.exact and self._expected.isfinite().all():
            verify.require_close(rows, self._expected, 0.03, "output on the model's own tensors")

    def _time_the_closest_again(self) -> None:
        # One timing of a short call says more about the host than about the kernel.
        bar = max(_CLOSE * min(self.seconds.values()), _SECONDS_A_ROUND)
        if bar > _SECONDS_BEYOND_NOISE * self._scale:
            return
        repeats = {
            each: max(1, round(_SECONDS_A_ROUND * self._scale / max(seconds, 1e-5)))
            for each, seconds in self.seconds.items()
            if seconds <= bar
        }
        rounds: dict[Candidate, list[float]] = {each: [] for each in repeats}
        for each in timing.in_turns(list(repeats)):
            if each in self.seconds:
                with self._guarded(each):
                    rounds[each].append(self._time(each, repeats[each]))
        for each in self.seconds.keys() & rounds.keys():
            self.seconds[each] = sorted(rounds[each])[1]

    def run(self, candidates: list[Candidate], stored: Mapping[str, float]) -> None:
        """Every candidate is checked in every process, so the cache can only save time."""
        timing.wait_for(self._spec.device)  # an earlier fault is not a candidate's
        for each in candidates:
            if crash := cache.earlier_crash(self._machine, each.label, each.backend.name):
                self.dropped.append(crash)
                continue
            with self._guarded(each):
                verify.prove(each, self._spec)
                self._check(each)
                self.seconds[each] = stored.get(each.label) or self._time(each, 1)
        # The stored ones too, which met another state of the GPU.
        if len(self.seconds) > 1 and any(each.label not in stored for each in self.seconds):
            self._time_the_closest_again()
