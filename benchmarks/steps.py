"""Time and peak memory of one eager sampling step, with attnsel and without."""

from __future__ import annotations

import argparse
import functools
import gc
import operator
import statistics

import models
import peers
import torch

import attnsel
from attnsel.core.text import table
from attnsel.planning.autotune import timing

PLAIN = "plain diffusers"
ROUNDS = {"sdxl": 50}  # it is bound by the host, and so the noisiest


def measure(name: str, backends: list[str], density: float) -> list[list[object]]:
    model, inputs = models.build(models.MODELS[name])
    device, copies = model.device, {each: models.twin(model) for each in (PLAIN, *backends)}
    for backend in backends:
        attnsel.set_backend(
            copies[backend], attnsel.Sparse(density=density) if backend == "sparse" else backend
        )

    def step(backend: str) -> torch.Tensor:
        output: torch.Tensor = copies[backend](**inputs, return_dict=False)[0]
        return output

    def seconds(backend: str) -> float:
        return timing.seconds_per_call(functools.partial(step, backend), 1, device)

    expected, facts = step(PLAIN).float(), {}
    for backend in copies:
        step(backend)  # measuring and planning
        torch.cuda.reset_peak_memory_stats()
        difference = (step(backend) - expected).norm() / expected.norm()
        ran = ", ".join(attnsel.report(copies[backend]).calls)
        facts[backend] = torch.cuda.max_memory_allocated() / 2**30, float(difference), ran
    # The host's speed drifts, so each step is compared with the plain step of its own round.
    times: dict[str, list[float]] = {backend: [] for backend in copies}
    for backend in timing.in_turns(list(copies), ROUNDS.get(name, 6)):
        times[backend].append(seconds(backend))
    rows: list[list[object]] = []
    for backend, (peak, change, ran) in facts.items():
        ms = 1e3 * statistics.median(times[backend])
        speed = statistics.median(map(operator.truediv, times[PLAIN], times[backend]))
        rows.append(
            [name, backend, f"{ms:.1f}", f"{speed:.3f}", f"{peak:.2f}", f"{change:.4f}", ran]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models.MODELS))
    parser.add_argument("--backends", nargs="+", default=["auto", "fast"])
    parser.add_argument("--density", type=float, default=0.2, help="of the backend `sparse`")
    options = parser.parse_args()
    print(peers.versions())
    for name in options.models:
        with torch.no_grad():
            rows = measure(name, options.backends, options.density)
        print(table(["Model", "Backend", "ms", "Speed", "Peak GiB", "Difference", "Ran"], rows))
        gc.collect()


if __name__ == "__main__":
    main()
