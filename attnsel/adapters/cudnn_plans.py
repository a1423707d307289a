"""Keeping cuDNN's backward from reading a gradient in another call's layout.

torch 2.11 keeps one backward plan for each layout of q, k and v, with the strides of the first
output gradient built in. A gradient with other strides then gives wrong values, and no error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attnsel.core import torch_private
from attnsel.core.inputs import Inputs, is_aligned


def _in_one_layout(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """Dense [B, S, H, D], which most models send."""
    gradient, *others = gradients
    if gradient is None or (gradient.transpose(1, 2).is_contiguous() and is_aligned(gradient)):
        return gradients
    copy = gradient.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return copy.transpose(1, 2), *others


def run_apart(run: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> torch.Tensor:
    """`run` a cuDNN call on plans that unrouted calls, with their own layouts, do not share."""
    if not inputs.needs_gradient or not torch_private.is_plain(inputs.query):
        return run(inputs)
    # Plans are looked up by the bits of dropout_p, so its float32 neighbour has its own.
    neighbour = inputs.dropout_p * (1 - 2**-23) or -0.0
    output = run(inputs._replace(dropout_p=neighbour))
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(_in_one_layout)
    return output
