"""Timing one step of a model on each backend, in turns."""

from __future__ import annotations

import functools
import gc
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import attnsel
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


def contest(title: str, copies: dict[str, Any], step: Callable[[Any], torch.Tensor]) -> str:
    def seconds(backend: str, steps: int = 1) -> float:
        return timing.seconds_per_call(functools.partial(step, copies[backend]), steps, DEVICE)

    expected, facts = step(copies[PLAIN]).float().clone(), {}
    for backend, model in copies.items():
        if backend != PLAIN:
            step(model)  # measuring and compiling
        torch.cuda.reset_peak_memory_stats()
        difference = float((step(model) - expected).norm() / expected.norm())
        peak, ran = torch.cuda.max_memory_allocated() / 2**30, attnsel.report(model).calls
        facts[backend] = [f"{peak:.2f}", f"{difference:.4f}", ", ".join(ran)]
    gc.freeze()  # a full collection of several models would add 0.2 s to one step or another
    times: dict[str, list[float]] = {backend: [] for backend in copies}
    rough = seconds(PLAIN)
    steps = max(1, round(_TURN / rough))
    for backend in timing.in_turns(list(copies), max(3, round(_SECONDS / rough / steps))):
        times[backend].append(seconds(backend, steps))
    gc.unfreeze()
    rows = []
    for backend, each in times.items():
        # The host's speed drifts, so each step is compared with the plain step of its own round.
        speed = statistics.median(map(operator.truediv, times[PLAIN], each))
        saved = statistics.median(map(operator.sub, times[PLAIN], each))
        said = attnsel.report(copies[backend]).seconds_saved
        figures = (f"{1e3 * x:.1f}" for x in (statistics.median(each), saved, said))
        rows.append([backend, f"{speed:.3f}", *figures, *facts[backend]])
    headings = ["Speed", "ms", "Saved", "The report says", "Peak GiB", "Difference", "Ran"]
    return table([title, *headings], rows)
