"""Running a call on the measured winner."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from attnsel.adapters import registry
from attnsel.core import timing, torch_private
from attnsel.core.call import Call
from attnsel.core.errors import Rejection
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch.looks import is_repaid
from attnsel.dispatch.measured import kinds, race, store, trial
from attnsel.dispatch.measured.candidates import Candidate, allows_lossy, candidates
from attnsel.dispatch.measured.ranking import Ranking
from attnsel.dispatch.select import Choice
from attnsel.dispatch.site import Site

_SECONDS_WORTH_A_LINE = 1.0
_logger = logging.getLogger("attnsel")
_rankings: dict[Hashable, Ranking] = {}
_lock = threading.RLock()  # two races at once would time each other
_racing = False


class Outcome(NamedTuple):
    output: torch.Tensor
    choice: Choice
    final: bool
    """Every later call like this one gets the same choice."""
    kept_mask: bool = False
    """Its padding was read, and running with a mask was still the fastest way."""


def _form(inputs: Inputs, call: Call, reading: Reading) -> trial.Form:
    mask = "padding" if reading.padding is not None and reading.padding.hides_keys else "none"
    if inputs.mask is not None:
        mask = "unread padding" if reading.kind == "padding" else "dense"
    query, value = inputs.query, inputs.value
    sizes = (query.shape[3], value.shape[3], inputs.grouped)
    mask = "learned" if call.mask_gradient else mask
    return trial.Form(query.device, query.dtype, *sizes, call.causal, call.training, mask)


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device, may_draw: bool) -> Iterator[None]:
    """Nothing here reaches the caller's random state, checkpoints or dispatch modes."""
    global _racing
    if _racing:
        raise RuntimeError("it calls auto or fast, for which it is itself a candidate.")
    _racing = True
    try:
        with (
            torch_private.without_dispatch_modes(),
            torch.inference_mode(False),
            torch_private.autograd_inside_op(),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
            # The device's backward thread may itself be waiting for the lock.
            torch.autograd.set_multithreading_enabled(False),
            torch.cuda.device(device if device.type == "cuda" else -1),
            timing.keeping_random_state(device, may_draw),
        ):
            yield
    finally:
        _racing = False


def _rank(
    lossy: bool,
    may_let_go: bool,
    inputs: Inputs,
    call: Call,
    reading: Reading,
    skipped: tuple[Rejection, ...],
) -> Ranking:
    start, kind = time.perf_counter(), kinds.kind_of(inputs, call, reading)
    title = kinds.describe(inputs, kind)
    field, unfit = candidates(lossy, may_let_go, inputs, call, reading)
    if [each.backend.exact for each in field] in ([], [True]):  # the fixed order does as well
        return Ranking(title, {}, (*skipped, *unfit))
    machine = kinds.machine(call)
    contest = race.Race(inputs, reading, _form(inputs, call, reading), machine)
    stored = store.load(machine, kind._asdict())
    may_draw = kind.dropout or any(each.backend.fingerprint for each in field)
    with _leaving_no_trace(inputs.query.device, may_draw):
        contest.run(field, stored)
    timings = {candidate.label: each for candidate, each in contest.timings.items()}
    if timings.keys() - stored.keys():
        store.save(machine, kind._asdict(), timings)
    ranking = Ranking(title, contest.timings, (*skipped, *unfit, *contest.dropped), may_let_go)
    for candidate in contest.timed_in_full:
        ranking.note_run(candidate, inputs, reading)
    seconds = time.perf_counter() - start
    if seconds > _SECONDS_WORTH_A_LINE:
        winner = ranking.fastest.name if ranking.fastest else "no candidate"
        message = "attnsel: took %.1f s to measure %s; %s is fastest."
        _logger.warning(message, seconds, title, winner)
    return ranking


def _run_first_that_works(
    ranking: Ranking, order: list[Candidate], inputs: Inputs, reading: Reading
) -> tuple[torch.Tensor, Candidate]:
    """A winner may still fail at another length. If all fail, the call itself is at fault."""
    failures: dict[Candidate, Rejection] = {}
    for candidate in order:
        try:
            output = candidate.run(inputs, reading)
        except (RuntimeError, AssertionError, ValueError) as failure:
            if candidate == order[-1]:
                raise
            failures[candidate] = race.dropped(candidate, failure)
            continue
        break
    for each in failures.items():
        ranking.drop(*each)
    return output, candidate


def run(
    name: str,
    inputs: Inputs,
    call: Call,
    reading: Reading,
    skipped: tuple[Rejection, ...],
    site: Site,
) -> Outcome | Ranking | None:
    """Without an `Outcome`, the fixed order is to run, and a `Ranking` has notes for its report."""
    lossy = allows_lossy(name, inputs)
    kind = kinds.kind_of(inputs, call, reading)
    is_small_sampling = not (call.training or is_repaid(inputs, call))
    may_let_go = site.is_eager_layer and kind.mask == "none" and is_small_sampling
    key = (lossy, may_let_go, kind, call, skipped, registry.revision, torch_private.sdpa_switches())
    ranking = _rankings.get(key)
    if ranking is None:
        if inputs.query.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        with _lock:
            ranking = _rankings.get(key) or _rank(lossy, may_let_go, inputs, call, reading, skipped)
            _rankings[key] = ranking
    if ranking.fastest is None:
        return ranking

    pins = {} if site.pins is None else site.pins.candidates
    pin = (key, inputs.query.shape, inputs.key.shape, reading.padding and reading.padding.counts)
    if not site.recomputing:  # a timing holds the backward, so a step counts once
        ranking.count(inputs, reading)
    order = [pins[pin]] if pin in pins else ranking.in_order(inputs, reading)
    output, candidate = _run_first_that_works(ranking, order, inputs, reading)
    ranking.note_run(candidate, inputs, reading)
    final = candidate == ranking.fastest
    if not final:
        pins[pin] = candidate
    hides_keys = reading.padding is not None and reading.padding.hides_keys
    kept_mask = hides_keys and candidate.way == "mask"
    return Outcome(output, ranking.reported(candidate.choice), final, kept_mask)
