"""`attnsel bench`: each backend's time and error at the shapes of real models."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import hardware
from attnsel.autotune import timing
from attnsel.core.errors import UnsupportedError, UsageError, nearest, one_line
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.accuracy import Shape
from attnsel.dispatch.check import backends

SHAPES = {
    "sd15": Shape(2, 8, 4096, 40, 4096),
    "sdxl": Shape(2, 10, 4096, 64, 4096),
    "flux": Shape(1, 24, 4608, 128, 4608),
    "cogvideox": Shape(2, 30, 17776, 64, 17776),
    "wan-480p": Shape(1, 12, 32760, 128, 32760),
    "wan-cross": Shape(1, 12, 32760, 128, 512),
    "wan-720p": Shape(1, 40, 75600, 128, 75600),
}
_GPU_DEFAULTS, _CPU_DEFAULTS = ("sdxl", "flux", "wan-480p"), ("1x4x512x64",)
_ONLY_WHEN_NAMED = ("math", "fp32")  # many times slower, and math needs Sq x Sk memory
_BASELINES = ("cudnn", "sdpa")


def parse_shape(text: str) -> Shape:
    spelling = text.strip().lower().replace("_", "-").replace("\N{MULTIPLICATION SIGN}", "x")
    if spelling in SHAPES:
        return SHAPES[spelling]
    match = re.fullmatch(r"(\d+)x(\d+)x(\d+)x(\d+)(?::(\d+))?", spelling.replace(" ", ""))
    if match is not None:
        shape = Shape(*map(int, match.groups(match[3])))
        if 0 not in shape:
            return shape
    guess = nearest(spelling, SHAPES)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise UsageError(
        f"Unknown shape {text!r}.{hint} Give BxHxSxD with positive sizes, BxHxSqxD:Sk, "
        f"or one of {', '.join(SHAPES)}."
    )


def _measure(shape: Shape, names: Sequence[str], dtype: torch.dtype) -> list[dict[str, Any]]:
    device = accuracy.default_device()
    tensors = accuracy.gaussian_inputs(shape, dtype, device)
    rows: dict[str, dict[str, Any]] = {}
    for name in names:
        row = rows[name] = {"shape": str(shape), "backend": name}
        try:
            output, row["kernel"] = accuracy.run_on(name, tensors)
            error = accuracy.relative_error(output, tensors)
        except UnsupportedError as refusal:
            row["skipped"] = " ".join(each.reason for each in refusal.rejections)
        except Exception as failure:
            row["skipped"] = one_line(failure)
        else:
            row |= {"error": error} if math.isfinite(error) else {"skipped": "non-finite output"}
    working = [name for name, row in rows.items() if "skipped" not in row]
    calls = {name: functools.partial(accuracy.run_on, name, tensors) for name in working}
    times = timing.milliseconds(calls, device)
    baseline = next((name for name in (*_BASELINES, *working) if name in times), "")
    for name, time in times.items():
        rows[name] |= {"ms": time, "baseline": baseline, "speedup": times[baseline] / time}
    return list(rows.values())


def run(shapes: Sequence[str], names: Sequence[str], dtype: str | None) -> dict[str, Any]:
    machine = hardware()
    parsed = [parse_shape(s) for s in shapes or (_GPU_DEFAULTS if machine.gpus else _CPU_DEFAULTS)]
    if names:
        names = registry.parse_names(list(names))
    else:
        names = [b.name for b in backends() if b.available and b.name not in _ONLY_WHEN_NAMED]
    dtype = dtype or accuracy.default_half(accuracy.default_device())
    with torch.inference_mode():
        rows = [row for shape in parsed for row in _measure(shape, names, getattr(torch, dtype))]
    device = machine.gpus[0].name if machine.gpus else machine.accelerator
    return {"device": device, "torch": machine.torch, "dtype": dtype, "results": rows}


def render(result: dict[str, Any]) -> str:
    rows = result["results"]
    timed = [
        [
            *(row["shape"], row["backend"], f"{row['ms']:.3f}"),
            *(f"{row['speedup']:.2f}x {row['baseline']}", f"{row['error']:.4f}"),
        ]
        for row in rows
        if "ms" in row
    ]
    return "\n".join(
        [
            f"{result['device']}, torch {result['torch']}, {result['dtype']}, whole calls\n",
            table(["Shape", "Backend", "ms", "Speed", "Error"], timed),
            *(
                f"Skipped {r['backend']} at {r['shape']}: {r['skipped']}"
                for r in rows
                if "skipped" in r
            ),
        ]
    )
