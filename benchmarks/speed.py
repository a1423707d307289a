"""Whole-call time and extra memory of the INT8 kernels, `auto` and `fast`, beside their peers."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import peers
import torch

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.bench import SHAPES, parse_shape
from attnsel.planning.autotune import timing

PEERS = ("cudnn", "flash3", "sage", "kitchen")
PADDED_KEYS = 64  # few, so that a padded call gains nothing from the keys that it skips


def _paddings(batch: int, keys: int) -> dict[str, torch.Tensor]:
    masks = {}
    for place, start in (("end", keys - PADDED_KEYS), ("middle", keys // 8)):
        masks[place] = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device="cuda")
        masks[place][..., start : start + PADDED_KEYS] = False
    return masks


def extra_bytes(call: Callable[[], torch.Tensor]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output = call()
    return torch.cuda.max_memory_allocated() - before - output.nbytes


def _sustained_milliseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """For short calls. Each first runs long enough to settle the card's clock."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for label in timing.in_turns(list(calls), 6):
        timing.seconds_per_call(calls[label], 400, torch.device("cuda"))
        times[label].append(1e3 * timing.seconds_per_call(calls[label], 700, torch.device("cuda")))
    return {label: statistics.median(each) for label, each in times.items()}


def measure(name: str, sustained: bool, only: list[str]) -> dict[str, Any]:
    shape, device = parse_shape(name), torch.device("cuda")
    tensors = accuracy.gaussian_inputs(shape, torch.bfloat16, device)
    functions = peers.candidates() | {"flash": peers.without_cudnn}
    functions |= {
        name: functools.partial(attnsel.attention, backend=name) for name in ("auto", "fast")
    }
    functions = {label: functions[label] for label in only or functions}
    calls = {label: functools.partial(function, *tensors) for label, function in functions.items()}
    errors = {label: accuracy.relative_error(call(), tensors) for label, call in calls.items()}
    for label in functions.keys() & peers.OURS:
        for place, mask in _paddings(shape.batch, shape.keys).items():
            calls[f"{label} {place}"] = functools.partial(functions[label], *tensors, mask)
    rounds = 16 if shape.queries < 8192 else 10
    times = (
        _sustained_milliseconds(calls) if sustained else timing.milliseconds(calls, device, rounds)
    )
    input_bytes = sum(tensor.nbytes for tensor in tensors)
    memory = {label: extra_bytes(call) / input_bytes for label, call in calls.items()}
    return {"name": name, "shape": str(shape), "ms": times, "error": errors, "memory": memory}


def render(results: list[dict[str, Any]]) -> str:
    rows = []
    for result in results:
        times = result["ms"]
        for label, error in result["error"].items():
            own = [each for each in times if each.split()[0] == label]
            rows.append(
                [
                    *(result["name"], label, f"{times[label]:.3f}"),
                    *(f"{times[p] / times[label]:.2f}" if p in times else "" for p in PEERS),
                    " ".join(f"{times[each] / times[label]:.3f}" for each in own[1:]),
                    *(f"{max(result['memory'][each] for each in own):.2f}", f"{error:.4f}"),
                ]
            )
    return table(
        ["Shape", "Kernel", "ms", *(f"x {p}" for p in PEERS), "Padded", "Memory", "Error"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--sustained", action="store_true", help="1,100 calls a turn, not 30 ms")
    parser.add_argument("--only", nargs="+", default=[], metavar="KERNEL")
    options = parser.parse_args()
    with torch.inference_mode():
        results = [measure(name, options.sustained, options.only) for name in options.shapes]
    print(peers.versions(), render(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({**peers.versions(), "results": results}, indent=1))


if __name__ == "__main__":
    main()
