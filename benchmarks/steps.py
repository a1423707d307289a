"""Time and peak memory of one eager sampling step, with attnsel and without."""

from __future__ import annotations

import argparse
import contextlib
import gc
import statistics

import models
import peers
import torch

import attnsel
from attnsel.autotune import timing
from attnsel.core.text import table

PLAIN = "plain diffusers"


def measure(name: str, backends: list[str]) -> list[list[object]]:
    model, inputs = models.build(models.MODELS[name])
    device = model.device

    def step() -> torch.Tensor:
        output: torch.Tensor = model(**inputs, return_dict=False)[0]
        return output

    def switched(backend: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if backend == PLAIN else attnsel.use_backend(model, backend)

    expected = step().float()
    repeats = max(1, round(0.4 / timing.seconds_per_call(step, 1, device)))
    facts = {}
    for backend in (PLAIN, *backends):
        with switched(backend):
            for _ in range(min(repeats + 1, 3)):  # measuring and planning
                step()
            torch.cuda.reset_peak_memory_stats()
            difference = (step() - expected).norm() / expected.norm()
            ran = ", ".join(attnsel.report(model).calls)
            facts[backend] = torch.cuda.max_memory_allocated() / 2**30, float(difference), ran
    seconds: dict[str, list[float]] = {backend: [] for backend in facts}
    for backend in timing.in_turns(list(facts)):
        with switched(backend):
            if repeats > 2:  # a short step would feel its first pass after the switch
                step()
            seconds[backend].append(timing.seconds_per_call(step, repeats, device))
    ms = {backend: 1e3 * statistics.median(each) for backend, each in seconds.items()}
    return [
        [name, b, f"{ms[b]:.1f}", f"{ms[PLAIN] / ms[b]:.3f}", f"{peak:.2f}", f"{change:.4f}", ran]
        for b, (peak, change, ran) in facts.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models.MODELS))
    parser.add_argument("--backends", nargs="+", default=["auto", "fast"])
    options = parser.parse_args()
    print(peers.versions())
    for name in options.models:
        with torch.no_grad():
            rows = measure(name, options.backends)
        print(table(["Model", "Backend", "ms", "Speed", "Peak GiB", "Difference", "Ran"], rows))
        gc.collect()


if __name__ == "__main__":
    main()
