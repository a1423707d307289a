"""The candidates of `auto` and `fast` in order, fastest first."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import torch

from attnsel.adapters.probe import hardware_of, installed_version, probe, probe_package
from attnsel.compat import ops, state
from attnsel.core.backend import Backend, usual_budget
from attnsel.core.cache import BoundedCache
from attnsel.core.call import Call
from attnsel.core.errors import Rejection
from attnsel.core.progress import announce_wait
from attnsel.core.spec import CallSpec
from attnsel.planning.autotune import cache, key, timing
from attnsel.planning.autotune.benchmark import Benchmark
from attnsel.planning.candidates import (
    Candidate,
    budget_of,
    candidates_of,
    competitors,
    rejections_of,
)

# cuDNN takes about 100 ms to prepare each new length, and a length serves about 100 calls.
SECONDS_FOR_NEW_LENGTHS = 1e-3
STEADY_SHAPES = 8
_LEAST_FOR_LOSSY = 4e9  # fewer operations cannot repay quantising, on any GPU
_TRIES_SHORT_OF_MEMORY = 3
_SECONDS_WORTH_A_LINE = 1.0
# Up to this, a GPU's forward is timed as its Python, which plain torch lacks.
_SECONDS_OF_HOST = 3e-4


class Ranking(NamedTuple):
    candidates: list[Candidate]
    """Empty if there was nothing to choose between."""
    skipped: list[Rejection]
    measured: str = ""
    """The timings, for the report."""
    lasting: bool = True
    """False if a passing state, such as a lack of memory, had a say."""
    seconds: Mapping[str, tuple[float, float]] = MappingProxyType({})
    """By label: this call's time on that candidate, and on torch's default."""


@dataclass
class _Timings:
    """Of one kind of call."""

    seconds: dict[str, float]
    dropped: list[Rejection]
    text: str
    tries_left: int
    operations: int
    """Of the call that was timed."""
    first_shapes: set[Hashable] = field(default_factory=set)


_timings: BoundedCache[Hashable, _Timings] = BoundedCache(1024)
_lock = threading.RLock()  # two benchmarks at once would time each other
_is_measuring = False


def _import_packages(backend: Backend, spec: CallSpec) -> Rejection | None:
    """A wheel for another torch may end the process as it loads, which must happen only once."""
    for requirement in backend.requirements:
        version = installed_version(requirement.distribution)
        if version is not None and requirement.module not in sys.modules:
            machine, label = key.machine(spec), f"import {requirement.distribution} {version}"
            if crash := cache.earlier_crash(machine, label, backend.name):
                return crash
            with _lock, cache.attempt(machine, label):
                probe_package(requirement)
    return None


def _too_coarse(backend: Backend, spec: CallSpec) -> Rejection | None:
    """Nearly every head would be redone, which its timing does not show."""
    platform, budget = probe([backend], spec.device), budget_of(backend, spec)
    error = backend.usual_error(platform)
    if budget is None or error <= budget or rejections_of(backend, platform, spec):
        return None
    reason = f"its usual error of {error} is above max_error={budget:g}."
    return Rejection(backend.name, "error", reason, "Raise max_error.")


def _competing(spec: CallSpec, name: str) -> tuple[list[Candidate], list[Rejection]]:
    """Those that fit the call, and why the other installed backends do not."""
    found: list[Candidate] = []
    skipped: list[Rejection] = []
    machine = hardware_of(spec.device)
    for backend in sorted(competitors(spec, name), key=lambda b: len(b.slower_than(machine))):
        if any(each.backend in backend.slower_than(machine) for each in found):
            continue
        refusal = _import_packages(backend, spec) or _too_coarse(backend, spec)
        candidates, rejections = ([], [refusal]) if refusal else candidates_of(backend, spec)
        subjects = {each.subject for each in rejections}
        is_absent = "package" in subjects and not probe([backend], spec.device).packages
        if not is_absent and "device" not in subjects:
            skipped += rejections
        # Without its package, flash is sdpa_flash.
        seen = {(each.kernel.tags, each.kernel.source) for each in found if each.kernel.tags}
        found += (each for each in candidates if (each.kernel.tags, each.kernel.source) not in seen)
    return found, skipped


@contextlib.contextmanager
def _measuring(device: torch.device) -> Iterator[None]:
    """Nothing here reaches the caller's checkpoints."""
    global _is_measuring
    if _is_measuring:
        raise RuntimeError("it calls auto or fast, for which it is itself a candidate.")
    _is_measuring = True
    try:
        with timing.own_autograd(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        _is_measuring = False


def _measure(candidates: list[Candidate], call: Call, spec: CallSpec, tries: int) -> _Timings:
    start, machine, kind = time.perf_counter(), key.machine(spec), key.tuning_key(spec)._asdict()
    kind |= {"compiled": True} if spec.is_timed_on_gpu_alone else {}
    stored = cache.load(machine, kind)
    with _measuring(spec.device):
        benchmark = Benchmark(call, spec, machine)
        benchmark.run(candidates, stored)
    order = sorted(benchmark.seconds, key=benchmark.seconds.__getitem__)
    seconds = {each.label: benchmark.seconds[each] for each in order}
    if seconds.keys() - stored.keys():
        cache.save(machine, kind, seconds)
    if (taken := time.perf_counter() - start) > _SECONDS_WORTH_A_LINE:
        message = "attnsel: took %.1f s to measure %s; %s is fastest."
        winner = order[0].name if order else "no candidate"
        logging.getLogger("attnsel").warning(message, taken, key.title(spec), winner)
    times = ", ".join(f"{each.name} {1e3 * seconds[each.label]:.3g}" for each in order)
    text = f"{key.title(spec)}: {times} ms" if times else ""
    tries = tries if benchmark.ran_out_of_memory else 0
    return _Timings(seconds, benchmark.dropped, text, tries, spec.operations)


def _beside_default(
    candidates: list[Candidate], timings: _Timings, spec: CallSpec
) -> dict[str, tuple[float, float]]:
    """Scaled to this call's size, in steps of 4%, so that near lengths share one `Choice`."""
    kernel = ops.torch_choice(spec, masked=spec.mask is not None or spec.mask_read)
    names = ("sdpa", kernel, f"sdpa_{kernel}")
    default = [
        each for each in candidates if each.strategy == "mask" and each.backend.name in names
    ]
    if not default:
        return {}
    scale = 2 ** (round(16 * math.log2(spec.operations / timings.operations)) / 16)
    theirs = timings.seconds[default[0].label] * scale
    least = 0.0 if spec.device.type == "cpu" else _SECONDS_OF_HOST * spec.cost
    ours = {each.label: max(timings.seconds[each.label] * scale, least) for each in candidates}
    return {label: (own if theirs > least else theirs, theirs) for label, own in ours.items()}


def rank(call: Call, spec: CallSpec, name: str) -> Ranking:
    """The first call of each kind is measured."""
    if spec.device.type != "cpu" and spec.operations < _LEAST_FOR_LOSSY:
        name = "auto"
    if name != "auto" and not spec.training:
        announce_wait(spec.device.type)
    # With a budget that is given, so that registered backends are checked too.
    candidates, skipped = _competing(spec._replace(max_error=usual_budget(spec)), name)
    if [each.backend.exact for each in candidates] in ([], [True]):
        return Ranking([], skipped)
    labels = tuple(each.label for each in candidates)
    kind = (key.tuning_key(spec), spec.device, spec.return_lse, spec.is_example, labels)
    with _lock:
        timings = _timings.get(kind)
        if state.is_capturing(spec.device):
            if timings is None:
                return Ranking([], skipped, lasting=False)
        elif timings is None or timings.tries_left:
            tries = _TRIES_SHORT_OF_MEMORY if timings is None else timings.tries_left
            timings = _measure(candidates, call, spec, tries - 1)
            _timings.put(kind, timings)
        if len(timings.first_shapes) < STEADY_SHAPES:
            timings.first_shapes.add((spec.shapes, spec.blocks))
    seconds, is_steady = timings.seconds, (spec.shapes, spec.blocks) in timings.first_shapes

    def cost(candidate: Candidate) -> float:
        keeps_lengths = is_steady and candidate.strategy in ("mask", "blocks")
        lengths = len(spec.blocks.kinds) if spec.blocks and candidate.strategy == "blocks" else 1
        new_lengths = lengths * (candidate.kernel.plans_lengths and not keeps_lengths)
        return seconds[candidate.label] + SECONDS_FOR_NEW_LENGTHS * new_lengths

    order = sorted((each for each in candidates if each.label in seconds), key=cost)
    compared = _beside_default(order, timings, spec)
    return Ranking(order, skipped + timings.dropped, timings.text, not timings.tries_left, compared)
