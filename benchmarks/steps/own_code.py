"""A Wan 1.3B step in Wan's own code, which calls flash-attn, under `attnsel run --provide`."""

import argparse
import importlib
import statistics
import subprocess
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path

import torch

from attnsel.core.text import table


def step_seconds(checkout: Path) -> float:
    """With random weights, on 81 frames of 480x832."""
    for name in ("wan", "wan.modules"):  # their __init__ files load the whole pipeline
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
    with torch.device("cuda"):
        model = importlib.import_module("wan.modules.model").WanModel(
            dim=1536, ffn_dim=8960, num_heads=12, num_layers=30
        )
        inputs = [torch.randn(16, 21, 60, 104)], torch.tensor([500.0]), [torch.randn(512, 4096)]
    model, seconds = model.to(torch.bfloat16), []
    for _ in range(5):
        start = time.perf_counter()
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            model(inputs[0], inputs[1].expand(1, 32760), inputs[2], seq_len=32760)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def tables(options: argparse.Namespace) -> Iterator[str]:
    if options.wan is None:
        raise SystemExit("own-code needs --wan, a checkout of Wan2.2.")
    times: dict[str, float] = {}
    for backend in options.backends or ["flash", "auto", "fast"]:
        launcher = ["-m", "attnsel", "run", "--provide", "flash_attn", "--backend", backend]
        command = [sys.executable, *launcher, "-m", __name__, options.wan]
        times[backend] = float(subprocess.check_output(command))
    first = next(iter(times.values()))
    rows = [[backend, f"{each:.3f}", f"{first / each:.2f}"] for backend, each in times.items()]
    yield table(["Backend", "Seconds", "Speed"], rows)


if __name__ == "__main__":  # in each backend's process
    print(step_seconds(Path(sys.argv[1])))
