"""Timing one step of a model on each backend, in turns."""

from __future__ import annotations

import functools
import gc
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import attnsel
from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from attnsel.planning.autotune import timing
from benchmarks.shared.calls import DEVICE
from benchmarks.steps import models

PLAIN = "plain diffusers"
_SECONDS = 5  # for each backend. A step that is bound by the host is short, and the noisiest.
_TURN = 0.12  # seconds of steps back to back, as in a sampling loop


def copies_of(model: Any, backends: Sequence[str], training: bool) -> dict[str, Any]:
    """A backend may be followed by a colon and a value of `keep_outputs`."""
    copies = {each: models.twin(model) for each in (PLAIN, *backends)}
    for label in backends:
        name, _, where = label.partition(":")
        backend = attnsel.Sparse(density=0.2) if name == "sparse" else name
        attnsel.set_backend(copies[label], backend, training=training, keep_outputs=where or "auto")  # type: ignore[arg-type]
    return copies


class Timed(NamedTuple):
    speed: float
    ms: float
    saved_ms: float


def timed(runs: Mapping[str, Callable[[], object]], least_rounds: int = 3) -> dict[str, Timed]:
    """Against the first. The host's speed drifts, so runs are compared within their own round."""
    gc.freeze()  # a full collection of several models would add 0.2 s to one run or another
    times: dict[str, list[float]] = {label: [] for label in runs}
    first = next(iter(runs))
    rough = timing.seconds_per_call(runs[first], 1, DEVICE)
    repeats = max(1, round(_TURN / rough))
    for label in timing.in_turns(list(runs), max(least_rounds, round(_SECONDS / rough / repeats))):
        times[label].append(1e3 * timing.seconds_per_call(runs[label], repeats, DEVICE))
    gc.unfreeze()
    return {
        label: Timed(
            statistics.median(map(operator.truediv, times[first], own)),
            statistics.median(own),
            statistics.median(map(operator.sub, times[first], own)),
        )
        for label, own in times.items()
    }


def contest(title: str, copies: dict[str, Any], step: Callable[[Any], torch.Tensor]) -> str:
    expected, facts = step(copies[PLAIN]).float().clone(), {}
    for backend, model in copies.items():
        if backend != PLAIN:
            step(model)  # measuring and compiling
        torch.cuda.reset_peak_memory_stats()
        difference = relative_error(step(model), expected)
        peak, ran = torch.cuda.max_memory_allocated() / 2**30, attnsel.report(model).calls
        facts[backend] = [f"{peak:.2f}", f"{difference:.4f}", ", ".join(ran)]
    runs, rows = {backend: functools.partial(step, model) for backend, model in copies.items()}, []
    for backend, (speed, ms, saved) in timed(runs).items():
        said = 1e3 * attnsel.report(copies[backend]).seconds_saved
        figures = (f"{x:.1f}" for x in (ms, saved, said))
        rows.append([backend, f"{speed:.3f}", *figures, *facts[backend]])
    headings = ["Speed", "ms", "Saved", "The report says", "Peak GiB", "Difference", "Ran"]
    return table([title, *headings], rows)
