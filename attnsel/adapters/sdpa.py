"""torch's own choice of kernel."""

from __future__ import annotations

import torch

from attnsel.core import masks, torch_private
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform


def run(inputs: Inputs) -> torch.Tensor:
    query, key, value, mask, dropout_p, is_causal, scale = inputs
    if mask is not None and mask.dtype != torch.bool:
        # The GPU kernels read a bias only in the query's dtype.
        wide = query.is_cpu and mask.dtype == torch.float32 and query.element_size() == 2
        mask = mask if wide else masks.additive(mask, query.dtype)
    output: torch.Tensor = torch_private.SDPA(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=inputs.grouped
    )
    return output


def _load(platform: Platform, call: Call) -> Kernel:
    return Kernel(run, "torch", zeroes_empty_rows=platform.accelerator == "cpu")


BACKEND = Backend(
    "sdpa",
    "PyTorch SDPA",
    lambda platform, call: Limits(),
    _load,
    aliases=("native", "torch", "pytorch", "sdp"),
)
