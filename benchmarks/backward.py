"""int8_train beside its peers: two forwards and a backward, and a Wan 1.3B LoRA step."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Iterator

import models
import peers
import peft
import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing

DEVICE = torch.device("cuda")
OURS = functools.partial(attnsel.attention, backend="int8_train")


def _step(
    attention: peers.Attention, tensors: accuracy.Tensors, masks: Iterator[list[torch.Tensor]]
) -> None:
    """As under a checkpoint."""
    mask = next(masks)
    attention(*tensors, *mask)
    output = attention(*tensors, *mask)
    torch.autograd.grad(output, tensors, output.detach())


def calls(name: str) -> dict[str, float]:
    is_padded = name == "captions"
    shape = parse_shape("2x24x4608x128" if is_padded else name)
    tensors = accuracy.gaussian_inputs(shape, torch.bfloat16, DEVICE)
    for tensor in tensors:
        tensor.requires_grad_()
    exact = {n: f for n, f in peers.candidates().items() if n in peers.EXACT}
    functions: dict[str, peers.Attention] = {
        **exact,
        "flash": peers.without_cudnn,
        "int8_train": OURS,
    }
    masks: list[list[torch.Tensor]] = [[]]
    if is_padded:
        functions = {"sdpa": F.scaled_dot_product_attention, "int8_train": OURS}
        keys = torch.arange(shape.keys, device=DEVICE)
        lengths = torch.randint(8, 512, (200, 2, 1, 1, 1), device=DEVICE)
        masks = [[(keys < each) | (keys >= 512)] for each in lengths]
    steps = {
        label: functools.partial(_step, function, tensors, itertools.cycle(masks))
        for label, function in functions.items()
    }
    return timing.milliseconds(steps, DEVICE)


def lora_step() -> dict[str, float]:
    model, inputs = models.build(models.wan)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=32, target_modules=targets), model)
    model.enable_gradient_checkpointing()
    copies = {"plain diffusers": model, "fast_train": models.twin(model)}
    attnsel.set_backend(copies["fast_train"], "fast_train", training=True)

    def step(label: str) -> None:
        copies[label](**inputs).sample.float().square().mean().backward()

    times = timing.milliseconds({label: functools.partial(step, label) for label in copies}, DEVICE)
    for label in copies:
        torch.cuda.reset_peak_memory_stats()
        step(label)
        print(f"{label}: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
    print(attnsel.report(copies["fast_train"]))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work", nargs="*", default=["wan-480p", "cogvideox", "flux", "captions", "wan-lora"]
    )
    rows = []
    for name in parser.parse_args().work:
        times = lora_step() if name == "wan-lora" else calls(name)
        *others, ours = times
        ratios = ", ".join(f"{times[each] / times[ours]:.2f} x {each}" for each in others)
        rows.append([name, f"{times[ours]:.2f}", ratios])
    print(peers.versions(), table(["Work", "ms", "Speed"], rows), sep="\n")


if __name__ == "__main__":
    main()
