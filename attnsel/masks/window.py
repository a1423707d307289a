"""flash-attn's bottom-right causal mask and sliding window, as calls with SDPA's meaning."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from attnsel.core.call import READ, SPLIT, Call, Options, Result, RunPart, joined
from attnsel.core.errors import UnsupportedError

_ROWS_AT_ONCE = 1024


def _rows(call: Call, start: int, stop: int, first_key: int, end_key: int) -> Call:
    key, value = (x[:, :, first_key:end_key] for x in (call.key, call.value))
    kept = call.kept and call.kept.map(lambda x: x[:, :, start:stop])
    return Call(call.query[:, :, start:stop], key, value, kept=kept)


def _shifted_causal(run: RunPart, call: Call, options: Options, diagonal: int) -> Result:
    """Query i sees the keys up to i + diagonal. Every backend has `is_causal`."""
    queries, keys, causal = call.query.shape[2], call.key.shape[2], options._replace(is_causal=True)
    if diagonal == 0:
        return run(call, causal)
    if diagonal < 0:
        blind = run(_rows(call, 0, -diagonal, 0, 0), options)
        return joined([blind, run(_rows(call, -diagonal, queries, 0, keys), causal)], 2)
    longer = Call(F.pad(call.query, (0, 0, diagonal, 0)), call.key, call.value)
    return run(longer, causal).map(lambda x: x[:, :, diagonal:])


def _band(run: RunPart, call: Call, options: Options, lowest: int, highest: int) -> Result:
    """Query i sees the keys from i + lowest to i + highest. Keys far from that are left out."""
    queries, keys, device = call.query.shape[2], call.key.shape[2], call.query.device
    parts = []
    for start in range(0, queries, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, queries)
        first, end = max(start + lowest, 0), max(min(stop + highest, keys), 0)
        part = _rows(call, start, stop, first, end)
        if stop - start > 1:
            seen = torch.ones(stop - start, end - first, dtype=torch.bool, device=device)
            part.mask = seen.triu(start + lowest - first).tril(start + highest - first)
        parts.append(run(part, options if part.mask is None else options.after(READ)))
    return joined(parts, 2)


def within_window(run: RunPart, call: Call, options: Options, takes_masks: bool) -> Result:
    """On 4-D tensors without a mask. `takes_masks` says that a dense mask is sure to run."""
    assert options.window is not None
    (left, right), options = options.window, options.after(SPLIT)._replace(window=None)
    queries, keys = call.query.shape[2], call.key.shape[2]
    hides_left, hides_right = 0 <= left < keys - 1, 0 <= right < queries - 1
    if not (hides_left or hides_right) or 0 in (queries, keys):
        return run(call, options)
    highest = keys - queries + right if hides_right else keys
    if not hides_left and not (takes_masks and highest > queries):  # else most rows are padding
        return _shifted_causal(run, call, options, highest)
    try:
        return _band(run, call, options, keys - queries - left if hides_left else -queries, highest)
    except UnsupportedError as error:
        note = f"The call has window_size=({left}, {right}), which runs as a mask."
        raise UnsupportedError(f"{error}\n{note}", error.rejections) from None
