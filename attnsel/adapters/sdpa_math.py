"""SDPA's math kernel, which builds the whole score matrix."""

from __future__ import annotations

import torch

from attnsel.core import masks, torch_private
from attnsel.core.backend import Backend, Kernel
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits


def run(inputs: Inputs) -> torch.Tensor:
    query, key, value, mask, dropout_p, is_causal, scale = inputs
    if mask is not None:  # the op would add a bool mask as zeros and ones
        mask = masks.additive(mask, torch.promote_types(query.dtype, torch.float32))
    output: torch.Tensor = torch_private.math_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=inputs.grouped
    )[0]
    return output


BACKEND = Backend(
    "math",
    "PyTorch math",
    lambda platform, call: Limits(),
    lambda platform, call: Kernel(run, "torch", zeroes_empty_rows=True),
    aliases=("_native_math", "sdpa_math"),
)
