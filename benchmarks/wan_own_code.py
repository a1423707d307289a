"""A Wan 1.3B step in Wan's own code, which calls flash-attn, under `attnsel run --provide`.

python benchmarks/wan_own_code.py CHECKOUT_OF_WAN2.2 [--backends flash fast]
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import time
import types
from pathlib import Path

import torch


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--backends", nargs="+", default=["flash", "auto", "fast"])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(step_seconds(options.checkout))
        return
    times = {}
    for backend in options.backends:
        launcher = ["-m", "attnsel", "run", "--provide", "flash_attn", "--backend", backend]
        command = [sys.executable, *launcher, __file__, options.checkout, "--child"]
        times[backend] = float(subprocess.check_output(command))
    for backend, seconds in times.items():
        print(f"{backend}: {seconds:.3f} s, {times[options.backends[0]] / seconds:.2f} times")


if __name__ == "__main__":
    main()
