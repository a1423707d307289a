"""Whole sparse calls beside cuDNN, int8_fp8 and comfy-kitchen, on Gaussian inputs and on clips."""

from __future__ import annotations

import argparse
import functools
import statistics
from pathlib import Path

import clips
import comfy_kitchen
import peers
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from speed import extra_bytes

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from attnsel.planning.autotune.verify import relative_error

DEVICE = torch.device("cuda")
DENSE = {name: peers.candidates()[name] for name in ("cudnn", "int8_fp8")}
kitchen_takes = functools.cache(comfy_kitchen.sol_attn_is_available)  # so that it is not timed


def ours(**options: float) -> peers.Attention:
    return functools.partial(attnsel.attention, backend=attnsel.Sparse(**options))  # type: ignore[arg-type]


def kitchen(**options: float) -> peers.Attention:
    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        head_dim, views = tensors[0].shape[3], [x.transpose(1, 2) for x in tensors]
        if not kitchen_takes(head_dim=head_dim):
            views = [F.pad(x, (0, 128 - head_dim)) for x in views]
        output: torch.Tensor = comfy_kitchen.sol_attn(*views, scale=head_dim**-0.5, **options)
        return output.transpose(1, 2)[..., :head_dim]

    return attend


def on_gaussian(name: str) -> str:
    tensors = accuracy.gaussian_inputs(parse_shape(name), torch.bfloat16, DEVICE)
    functions = DENSE | {
        "kitchen, 20%": kitchen(topk_ratio=0.2),
        "density=0.2": ours(density=0.2),
        "max_error=0.1": ours(max_error=0.1),
    }
    calls = {label: functools.partial(each, *tensors) for label, each in functions.items()}
    times, exact, rows = timing.milliseconds(calls, DEVICE), calls["cudnn"]()[:, :2], []
    for label, call in calls.items():
        memory = extra_bytes(call) / sum(x.nbytes for x in tensors)
        figures = (times[label], times["cudnn"] / times[label], memory)
        error = relative_error(call()[:, :2], exact)
        rows.append([label, *(f"{each:.2f}" for each in figures), f"{error:.3f}"])
    return table([name, "ms", "x cuDNN", "Extra memory / qkv", "Error"], rows)


def on_clips(plot: Path | None) -> str:
    """A batch of four clips. Times are summed over five layers, and errors are their mean."""
    shares = (0.05, 0.1, 0.2, 0.3, 0.5)
    curves = {
        "attnsel, max_error": {each: ours(max_error=each) for each in (0.2, 0.1, 0.05, 0.03)},
        "attnsel, density": {each: ours(density=each) for each in shares},
        "kitchen, topk_ratio": {each: kitchen(topk_ratio=each) for each in shares},
        "kitchen, tau": {each: kitchen(tau=each) for each in (1.5, 1.0, 0.5, 0.0)},
        "kitchen sorted, topk_ratio": {
            each: kitchen(topk_ratio=each, key_order_from=0) for each in (0.02, *shares[:3])
        },
    }
    functions = DENSE | {
        f"{name}={setting}": function
        for name, curve in curves.items()
        for setting, function in curve.items()
    }
    batch = [clips.activations(each) for each in clips.HELD_OUT]
    times, errors = dict.fromkeys(functions, 0.0), {label: list[float]() for label in functions}
    for layer in (0, 2, 5, 8, 11):
        tensors = [torch.cat(each) for each in zip(*(clip[layer] for clip in batch), strict=True)]
        calls = {label: functools.partial(each, *tensors) for label, each in functions.items()}
        exact = calls["cudnn"]()
        for label, ms in timing.milliseconds(calls, DEVICE, rounds=2).items():
            times[label] += ms
            errors[label].append(relative_error(calls[label](), exact))
    points = {each: (times["cudnn"] / times[each], statistics.mean(errors[each])) for each in times}

    if plot is not None:
        figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
        for name, curve in curves.items():
            speeds, heights = zip(*(points[f"{name}={each}"] for each in curve), strict=True)
            axes.plot(speeds, heights, "o-" if "attnsel" in name else "s--", label=name)
        axes.plot(*points["int8_fp8"], "k*", label="attnsel int8_fp8, dense")
        axes.set(xlabel="Speed relative to cuDNN", ylabel="Relative error", xlim=0, ylim=0)
        axes.legend(frameon=False)
        figure.savefig(plot, dpi=110)
    rows = [[label, f"{speed:.2f}", f"{error:.3f}"] for label, (speed, error) in points.items()]
    return table(["Four clips", "x cuDNN", "Error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=["wan-480p", "wan-720p", "clips"])
    parser.add_argument("--plot", type=Path, help="error against speed, on the clips")
    options = parser.parse_args()
    print(peers.versions())
    print("sol_attn takes head dim 64:", kitchen_takes(head_dim=64))
    for name in options.work:
        print(on_clips(options.plot) if name == "clips" else on_gaussian(name))


if __name__ == "__main__":
    main()
