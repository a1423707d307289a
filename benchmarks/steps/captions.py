"""Checkpointed training steps of Qwen-Image whose captions change."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from benchmarks.steps import models
from benchmarks.steps.contest import contest, copies_of

LONGEST = 300


def measure(title: str, lengths: Iterable[int]) -> str:
    def step(model: Any) -> torch.Tensor:
        mask = models.text_mask(LONGEST, next(captions[model]), padded_to=LONGEST)
        changed = {"encoder_hidden_states_mask": mask.to(model.device)}
        output: torch.Tensor = model(**inputs | changed, return_dict=False)[0]
        torch.autograd.backward(output.float().square().mean())
        return output[0].detach()  # of the caption that stays

    model, inputs = models.build(models.qwen_image)
    model.requires_grad_(False).enable_gradient_checkpointing()
    model.img_in.requires_grad_()  # as with a LoRA, the gradient passes through every block
    copies = copies_of(model, ["auto"], training=True)
    captions = {each: itertools.cycle(lengths) for each in copies.values()}
    return contest(title, copies, step)


def tables(options: argparse.Namespace) -> Iterator[str]:
    yield measure("A new length in each step", range(20, LONGEST, 20))
    yield measure("Two lengths in turn", (45, 75))
