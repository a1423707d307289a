"""What a backward starts from, and the tensors that it fills."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.kernels.forward.quantise import Operands
from attnsel.kernels.program import Recorder


class Saved(NamedTuple):
    operands: Operands
    """K is quantised as the forward did it, so the backward meets the very same logits."""
    value: torch.Tensor
    keep: torch.Tensor | None
    output: torch.Tensor
    lse: torch.Tensor
    """In log2 units, with K centred."""


def empty_gradients(program: Recorder, saved: Saved) -> list[torch.Tensor]:
    gradients = list(map(program.empty_like, (saved.operands.query, saved.value, saved.value)))
    for each in gradients[1:] if saved.keep is not None else ():  # only kept keys are written
        program.call(torch.Tensor.zero_, each)
    return gradients
