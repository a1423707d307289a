"""Float64 attention for a sample of the query rows, in memory that does not grow with them."""

from __future__ import annotations

import torch

from attnsel.adapters import sdpa_math
from attnsel.core import masks
from attnsel.core.inputs import Inputs

_ROWS = 64
_KEY_ELEMENTS_AT_ONCE = 2**22


def rows_of(inputs: Inputs) -> torch.Tensor:
    length = inputs.query.shape[2]
    rows = torch.linspace(0, length - 1, min(length, _ROWS), dtype=torch.float64, device="cpu")
    return rows.round().long().to(inputs.query.device)


def _sampled_mask(
    inputs: Inputs, rows: torch.Tensor, sample: slice, heads: slice
) -> torch.Tensor | None:
    mask = inputs.mask
    if mask is not None:
        mask = mask.expand(*inputs.query.shape[:3], -1)[sample, heads][:, :, rows]
    return masks.with_causal(mask, rows, inputs.key) if inputs.is_causal else mask


def reference(inputs: Inputs, rows: torch.Tensor) -> torch.Tensor:
    """[B, H, rows, Dv], a few heads at a time."""
    query, key, value = inputs[:3]
    wide = torch.float32 if query.is_mps else torch.float64
    result = query.new_empty(*query.shape[:2], len(rows), value.shape[3], dtype=wide)
    group = query.shape[1] // key.shape[1]
    step = max(1, _KEY_ELEMENTS_AT_ONCE // (key.shape[2] * max(key.shape[3], _ROWS) * group))
    for index in range(len(query)):
        for first in range(0, key.shape[1], step):
            sample, kv_heads = slice(index, index + 1), slice(first, first + step)
            heads = slice(first * group, (first + step) * group)
            tensors = (
                query[sample, heads][:, :, rows],
                key[sample, kv_heads],
                value[sample, kv_heads],
            )
            mask = _sampled_mask(inputs, rows, sample, heads)
            part = Inputs(*tensors, mask, 0.0, False, inputs.scale)
            result[sample, heads] = sdpa_math.run(part.to(wide))
    return result
