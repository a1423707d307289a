"""A checkpointed LoRA step in musubi-tuner's own Wan 1.3B, under `attnsel run`."""

import argparse
import importlib
import statistics
import subprocess
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import torch

from attnsel.core.text import table
from attnsel.planning.autotune import timing
from benchmarks.shared.calls import DEVICE


def step_seconds(source: Path) -> float:
    """With random weights, on 81 frames of 480x832."""
    sys.path.insert(0, str(source))
    name = "musubi_tuner.wan.modules"  # its __init__ file loads the text encoder and the VAE
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(source.joinpath(*name.split(".")))]
    with DEVICE:
        model = importlib.import_module(f"{name}.model").WanModel(
            dim=1536, ffn_dim=8960, num_heads=12, num_layers=30, attn_mode="torch"
        )
        video, text = torch.randn(16, 21, 60, 104), torch.randn(512, 4096)
    model.requires_grad_(False).to(torch.bfloat16).enable_gradient_checkpointing()
    lora = importlib.import_module("musubi_tuner.networks.lora_wan")
    network = lora.create_arch_network(1.0, 32, 32, None, [], model)
    network.apply_to([], model, apply_text_encoder=False, apply_unet=True)
    network.to(DEVICE)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            (output,) = model([video.requires_grad_()], video.new_tensor([500.0]), [text], 32760)
        output.float().square().mean().backward()

    return statistics.median([timing.seconds_per_call(step, 1, DEVICE) for _ in range(5)][2:])


def tables(options: argparse.Namespace) -> Iterator[str]:
    if options.musubi is None:
        raise SystemExit("musubi needs --musubi, the src folder of a checkout of musubi-tuner.")
    found: dict[str, list[float]] = {}
    for backend in ("plain", *(options.backends or ["auto"])):
        launcher = ["-m", "attnsel", "run", "--backend", backend] * (backend != "plain")
        output = subprocess.check_output(
            [sys.executable, *launcher, "-m", __name__, options.musubi]
        )
        found[backend] = list(map(float, output.split()[-2:]))
    rows = [
        [backend, f"{seconds:.3f}", f"{found['plain'][0] / seconds:.2f}", f"{peak:.2f}"]
        for backend, (seconds, peak) in found.items()
    ]
    yield table(["Backend", "Seconds", "Speed", "Peak GiB"], rows)


if __name__ == "__main__":  # in each backend's process
    print(step_seconds(Path(sys.argv[1])), torch.cuda.max_memory_allocated() / 2**30)
