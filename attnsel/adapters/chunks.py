"""SDPA's math kernel on a few query rows at a time, in memory that is linear in the length."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from attnsel.adapters import sdpa_math
from attnsel.core import masks
from attnsel.core.inputs import Inputs

SCORES_AT_ONCE = 2**24


def run_rows(inputs: Inputs, rows: range) -> torch.Tensor:
    mask = inputs.mask
    if mask is not None and mask.shape[2] > 1:
        mask = mask[:, :, rows.start : rows.stop]
    if inputs.is_causal:
        mask = masks.with_causal(mask, rows, inputs.key)
    query = inputs.query[:, :, rows.start : rows.stop]
    return sdpa_math.run(inputs._replace(query=query, mask=mask, is_causal=False))


def run(inputs: Inputs) -> torch.Tensor:
    batch, heads, length, _ = inputs.query.shape
    step = max(1, SCORES_AT_ONCE // (batch * heads * inputs.key.shape[2]))
    chunks = [range(start, min(start + step, length)) for start in range(0, length, step)]
    if len(chunks) == 1 or not inputs.needs_gradient:
        return torch.cat([run_rows(inputs, rows) for rows in chunks], 2)

    # Recomputed in backward, or every chunk's scores would be kept. The tensors are passed one
    # by one, so that the checkpoint finds their device and repeats its dropout.
    def run_fields(rows: range, *fields: Any) -> torch.Tensor:
        return run_rows(Inputs(*fields), rows)

    parts = [checkpoint(run_fields, rows, *inputs, use_reentrant=False) for rows in chunks]
    return torch.cat(parts, 2)
