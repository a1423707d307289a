"""Whole sparse calls on Gaussian inputs, beside cuDNN, int8_fp8 and any comfy-kitchen."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared import peers
from benchmarks.shared.calls import DEVICE, extra_bytes, inputs

DENSE = {name: peers.candidates()[name] for name in ("cudnn", "int8_fp8")}


def ours(**options: float) -> peers.Attention:
    return functools.partial(attnsel.attention, backend=attnsel.Sparse(**options))  # type: ignore[arg-type]


def kitchen(**options: float) -> peers.Attention:
    import comfy_kitchen

    kitchen_takes = functools.cache(comfy_kitchen.sol_attn_is_available)  # so that it is not timed

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        head_dim, views = tensors[0].shape[3], [x.transpose(1, 2) for x in tensors]
        if not kitchen_takes(head_dim=head_dim):
            views = [F.pad(x, (0, 128 - head_dim)) for x in views]
        output: torch.Tensor = comfy_kitchen.sol_attn(*views, scale=head_dim**-0.5, **options)
        return output.transpose(1, 2)[..., :head_dim]

    return attend


def on_gaussian(name: str) -> str:
    tensors = inputs(parse_shape(name))
    functions = DENSE | {"density=0.2": ours(density=0.2), "max_error=0.1": ours(max_error=0.1)}
    if "comfy-kitchen" in peers.versions():
        functions["kitchen, 20%"] = kitchen(topk_ratio=0.2)
    calls = {label: functools.partial(each, *tensors) for label, each in functions.items()}
    times, exact, rows = timing.milliseconds(calls, DEVICE), calls["cudnn"]()[:, :2], []
    for label, call in calls.items():
        memory = extra_bytes(call) / sum(x.nbytes for x in tensors)
        figures = (times[label], times["cudnn"] / times[label], memory)
        error = relative_error(call()[:, :2], exact)
        rows.append([label, *(f"{each:.2f}" for each in figures), f"{error:.3f}"])
    return table([name, "ms", "x cuDNN", "Extra memory / qkv", "Error"], rows)


def tables(options: argparse.Namespace) -> Iterator[str]:
    return map(on_gaussian, options.shapes or ["wan-480p", "wan-720p"])
