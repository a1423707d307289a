"""Checkpointed training steps of Qwen-Image whose captions change, with attnsel and without."""

from __future__ import annotations

import argparse
import functools
import gc

import models
import peers
import torch

import attnsel
from attnsel.core.text import table
from attnsel.planning.autotune import timing

LONGEST = 300
SCHEDULES = {
    "a new length in each step": list(range(30, 270, 30)),
    "two lengths in turn": [45, 75] * 2,
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model, inputs = models.build(models.qwen_image)
    model.requires_grad_(False).enable_gradient_checkpointing()
    model.img_in.requires_grad_()  # as with a LoRA, the gradient passes through every block

    copies = {False: model, True: models.twin(model)}
    attnsel.set_backend(copies[True], "auto", training=True)

    def step(mask: torch.Tensor, routed: bool) -> None:
        output = copies[routed](**inputs | {"encoder_hidden_states_mask": mask}, return_dict=False)
        output[0].float().square().mean().backward()

    def seconds(length: int, routed: bool) -> float:
        mask = models.text_mask(LONGEST, length, padded_to=LONGEST).to(model.device)
        return timing.seconds_per_call(functools.partial(step, mask, routed), 1, model.device)

    for routed in (False, True):  # measuring
        seconds(20, routed)
    gc.freeze()  # a full collection of two models would add 0.2 s to one step or the other
    rows = []
    for title, lengths in SCHEDULES.items():
        times = [(seconds(length, False), seconds(length, True)) for length in lengths]
        plain, auto = (1e3 * sum(each) / len(lengths) for each in zip(*times, strict=True))
        each_step = " ".join(f"{a / b:.2f}" for a, b in times)
        rows.append([title, f"{plain:.0f}", f"{plain / auto:.3f}", each_step])
    print(peers.versions(), table(["Captions", "Plain, ms", "auto", "Each step"], rows), sep="\n")


if __name__ == "__main__":
    main()
