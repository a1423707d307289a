"""What the forward keeps for a backward, and the tensors that a backward fills."""

from __future__ import annotations

from typing import NamedTuple

import torch

from attnsel.kernels.forward.variants import empty_output

Gradients = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Saved(NamedTuple):
    """K is kept as the forward quantised it, so the backward meets the very same logits."""

    query: torch.Tensor
    key: torch.Tensor
    key_scale: torch.Tensor
    value: torch.Tensor
    keep: torch.Tensor | None
    order: torch.Tensor | None
    key_counts: torch.Tensor | None
    output: torch.Tensor
    lse: torch.Tensor
    """In log2 units, with K centred."""


def empty_gradients(saved: Saved) -> Gradients:
    dq, dk, dv = map(empty_output, (saved.query, saved.value, saved.value))
    # The kernels write the kept keys alone.
    return (dq, dk, dv) if saved.keep is None else (dq, dk.zero_(), dv.zero_())
