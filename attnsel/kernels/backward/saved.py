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
    mask: torch.Tensor | None
    """Its edges or its bias. The keys that it drops are in the operands."""
    output: torch.Tensor
    lse: torch.Tensor
    """In log2 units, with K centred."""


def empty_gradients(program: Recorder, saved: Saved) -> list[torch.Tensor]:
    gradients = list(map(program.empty_like, (saved.operands.query, saved.value, saved.value)))
    drops_keys = saved.operands.statistics.order is not None
    for each in gradients[1:] if drops_keys else ():  # only kept keys are written
        program.call(torch.Tensor.zero_, each)
    return gradients
