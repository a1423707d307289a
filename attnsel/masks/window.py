"""flash-attn's bottom-right causal mask and sliding window, as calls with SDPA's meaning."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from attnsel.core.errors import UnsupportedError
from attnsel.core.request import Request, Result, Run, joined
from attnsel.masks.types import Dense

_ROWS_AT_ONCE = 1024


def _rows(request: Request, start: int, stop: int, first_key: int, end_key: int) -> Request:
    key, value = (x[:, :, first_key:end_key] for x in (request.key, request.value))
    return request.with_tensors(request.query[:, :, start:stop], key, value)


def _shifted_causal(run: Run, request: Request, diagonal: int) -> Result:
    """Query i sees the keys up to i + diagonal. Every backend has `is_causal`."""
    queries, keys = request.query.shape[2], request.key.shape[2]
    causal = replace(request, is_causal=True)
    if diagonal == 0:
        return run(causal)
    if diagonal < 0:
        blind = run(_rows(request, 0, -diagonal, 0, 0))
        return joined([blind, run(_rows(causal, -diagonal, queries, 0, keys))], 2)
    result = run(replace(causal, query=F.pad(request.query, (0, 0, diagonal, 0))))
    lse = None if result.lse is None else result.lse[:, :, diagonal:]
    return Result(result.out[:, :, diagonal:], lse)


def _band(run: Run, request: Request, lowest: int, highest: int) -> Result:
    """Query i sees the keys from i + lowest to i + highest. Keys far from that are left out."""
    queries, keys, device = request.query.shape[2], request.key.shape[2], request.query.device
    parts = []
    for start in range(0, queries, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, queries)
        first, end = max(start + lowest, 0), max(min(stop + highest, keys), 0)
        part = _rows(request, start, stop, first, end)
        if stop - start > 1:
            seen = torch.ones(stop - start, end - first, dtype=torch.bool, device=device)
            seen = seen.triu(start + lowest - first).tril(start + highest - first)
            part.mask, part.mask_read = Dense(seen), True
        parts.append(run(part))
    return joined(parts, 2)


def within_window(run: Run, request: Request, takes_masks: bool) -> Result:
    """On 4-D tensors without a mask. `takes_masks` says that a dense mask is sure to run."""
    assert request.window is not None
    (left, right), request = request.window, replace(request, window=None)
    queries, keys = request.query.shape[2], request.key.shape[2]
    hides_left, hides_right = 0 <= left < keys - 1, 0 <= right < queries - 1
    if not (hides_left or hides_right) or 0 in (queries, keys):
        return run(request)
    highest = keys - queries + right if hides_right else keys
    if not hides_left and not (takes_masks and highest > queries):  # else most rows are padding
        return _shifted_causal(run, request, highest)
    try:
        return _band(run, request, keys - queries - left if hides_left else -queries, highest)
    except UnsupportedError as error:
        note = f"The call has window_size=({left}, {right}), which runs as a mask."
        raise UnsupportedError(f"{error}\n{note}", error.rejections) from None
