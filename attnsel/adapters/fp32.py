"""Attention in float32 whatever arrives, in memory that is linear in the length."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from attnsel.adapters import efficient, sdpa_math
from attnsel.core import masks
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform

_SCORES_AT_ONCE = 2**24


def _run_rows(inputs: Inputs, rows: range) -> torch.Tensor:
    mask = inputs.mask
    if mask is not None and mask.shape[2] > 1:
        mask = mask[:, :, rows.start : rows.stop]
    if inputs.is_causal:
        mask = masks.with_causal(mask, rows, inputs.key)
    query = inputs.query[:, :, rows.start : rows.stop]
    return sdpa_math.run(inputs._replace(query=query, mask=mask, is_causal=False))


def _run_in_chunks(inputs: Inputs) -> torch.Tensor:
    batch, heads, length, _ = inputs.query.shape
    step = max(1, _SCORES_AT_ONCE // (batch * heads * inputs.key.shape[2]))
    chunks = [range(start, min(start + step, length)) for start in range(0, length, step)]
    if len(chunks) == 1 or not inputs.needs_gradient:
        return torch.cat([_run_rows(inputs, rows) for rows in chunks], 2)

    # Recomputed in backward, or every chunk's scores would be kept. The tensors are passed one
    # by one, so that the checkpoint finds their device and repeats its dropout.
    def run(rows: range, *fields: Any) -> torch.Tensor:
        return _run_rows(Inputs(*fields), rows)

    parts = [checkpoint(run, rows, *inputs, use_reentrant=False) for rows in chunks]
    return torch.cat(parts, 2)


def _load(platform: Platform, call: Call) -> Kernel:
    if platform.accelerator == "cuda" and "float64" not in (call.dtypes or ()):
        return replace(efficient.KERNEL, float32=True)
    return Kernel(_run_in_chunks, "torch, in chunks", zeroes_empty_rows=True, float32=True)


BACKEND = Backend("fp32", "Float32", lambda platform, call: Limits(), _load, aliases=("float32",))
