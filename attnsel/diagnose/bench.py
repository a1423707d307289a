"""`attnsel bench`: each backend's time and error at the shapes of real models."""

from __future__ import annotations

import functools
import math
import platform
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import hardware
from attnsel.core.advice.installs import PACKAGES
from attnsel.core.advice.messages import one_line
from attnsel.core.advice.target import installed_version
from attnsel.core.errors import UnsupportedError, UsageError, nearest
from attnsel.core.names import AUTOMATIC
from attnsel.core.platform import Platform
from attnsel.diagnose import accuracy, bench_text
from attnsel.diagnose.accuracy import Shape, Tensors
from attnsel.diagnose.machine import nvidia_gpus
from attnsel.planning.autotune import timing
from attnsel.planning.check import check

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
_ONLY_WHEN_NAMED = ("math", "fp32", "flex")  # many times slower, or slow to compile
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


def _is_exact(name: str, train: bool) -> bool:
    if name in AUTOMATIC:
        return name == "auto" or (train and name == "fast")
    return registry.backend_named(name).exact


def _checked(name: str, tensors: Tensors, train: bool) -> dict[str, Any]:
    """The kernel's name and its error, or why it is skipped."""
    try:
        output, kernel = accuracy.run_on(name, tensors)
        error = (accuracy.training_error if train else accuracy.relative_error)(output, tensors)
    except UnsupportedError as refusal:
        return {"skipped": " ".join(each.reason for each in refusal.rejections)}
    except Exception as failure:
        return {"skipped": one_line(failure)}
    if not math.isfinite(error):
        return {"kernel": kernel, "skipped": "non-finite output"}
    exact = _is_exact(name, train)
    wrong = error > accuracy.tolerance(name, exact) * (2 if train else 1)
    return {"kernel": kernel, "error": error, "exact": exact, "wrong": wrong}


def _measure(
    shape: Shape, names: Sequence[str], dtype: torch.dtype, train: bool
) -> list[dict[str, Any]]:
    device = accuracy.default_device()
    rows: dict[str, dict[str, Any]] = {n: {"shape": str(shape), "backend": n} for n in names}
    try:
        tensors = accuracy.gaussian_inputs(shape, dtype, device)
    except (RuntimeError, TypeError) as failure:  # too large for the device, or for torch
        return [row | {"skipped": one_line(failure)} for row in rows.values()]
    for tensor in tensors:
        tensor.requires_grad_(train)

    def step(name: str) -> None:
        output = accuracy.run_on(name, tensors)[0]
        if train:
            torch.autograd.grad(output, tensors, output.detach())

    for name, row in rows.items():
        row |= _checked(name, tensors, train)
    working = [name for name, row in rows.items() if "skipped" not in row]
    times = timing.milliseconds({name: functools.partial(step, name) for name in working}, device)
    baseline = next((name for name in (*_BASELINES, *working) if name in times), "")
    for name, time in times.items():
        rows[name] |= {"ms": time, "baseline": baseline, "speedup": times[baseline] / time}
    return list(rows.values())


def _environment(machine: Platform) -> dict[str, str]:
    """What a reader of the timings needs to know, with no path or name of the user's."""
    facts = {
        "OS": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        "driver": next((gpu["driver"] for gpu in nvidia_gpus()), None),
        "cuDNN": machine.cudnn and "{}.{}".format(*machine.cudnn),
    }
    facts |= {name: installed_version(name) for name in ("attnsel", *PACKAGES)}
    return {name: value for name, value in facts.items() if value}


def run(
    shapes: Sequence[str], names: Sequence[str], dtype: str | None, train: bool = False
) -> dict[str, Any]:
    machine = hardware()
    parsed = [parse_shape(s) for s in shapes or (_GPU_DEFAULTS if machine.gpus else _CPU_DEFAULTS)]
    if names:
        names = registry.parse_names(list(names))
    else:
        wanted = (each for each in registry.all_backends() if train or not each.trains_lossily)
        usual = (each.name for each in wanted if each.name not in _ONLY_WHEN_NAMED)
        names = [name for name in usual if not check(name, training=train)]
    dtype = dtype or accuracy.default_half(accuracy.default_device())
    rows = []
    with torch.enable_grad() if train else torch.inference_mode():
        for shape in dict.fromkeys(parsed):
            print(f"Timing {shape}", file=sys.stderr)
            rows += _measure(shape, names, getattr(torch, dtype), train)
    return {
        "device": machine.gpus[0].name if machine.gpus else machine.accelerator,
        "torch": machine.torch,
        "dtype": dtype,
        "training": train,
        "environment": _environment(machine),
        "results": rows,
        "verdict": bench_text.verdict(rows, train),
    }
