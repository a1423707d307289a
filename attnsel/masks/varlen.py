"""Sequences that lie end to end in [1, H, tokens, D] tensors, and flash-attn's windows, as runs."""

from __future__ import annotations

import functools
from collections.abc import Callable

from attnsel.compat import state
from attnsel.core.call import Call, Options, Result
from attnsel.core.errors import UsageError
from attnsel.core.spec import FAKE, JIT_TRACER, TRACER
from attnsel.core.tensors import as_samples
from attnsel.masks import groups
from attnsel.masks.classify import Found, narrowest, remembered
from attnsel.masks.groups import FAR, Group
from attnsel.masks.segments import Lengths, Segments, start_reading

RunFound = Callable[[Call, Found], Result]


def _bounds(queries: int, keys: int, options: Options) -> tuple[int, int]:
    """A window is aligned with a sequence's end, and `is_causal` with its start."""
    left, right = options.window or (-1, -1)
    highest = FAR if right < 0 else keys - queries + right
    return -FAR if left < 0 else keys - queries - left, min(
        highest, 0 if options.is_causal else FAR
    )


def within(run: RunFound, call: Call, options: Options, lengths: Lengths) -> Result:
    """Each sequence sees its own keys. Queries after the last see none."""
    queries, keys, device = call.query.shape[2], sum(n for _, n in lengths), call.query.device
    if keys < call.key.shape[2]:
        call = call.with_tensors(
            call.query, *(x[:, :, :keys] for x in call.tensors[1:]), kept=call.kept
        )
    if not (queries and keys):
        return run(call, "none")

    def find() -> Found:
        found, row, key = list[Group](), 0, 0
        for own in (*lengths, (queries - sum(n for n, _ in lengths), 0)):
            found += (each.moved(row, key) for each in groups.window(*own, *_bounds(*own, options)))
            row, key = row + own[0], key + own[1]
        return narrowest([found], keys, device)

    return run(
        call, remembered((queries, tuple(lengths), options.window, options.is_causal), device, find)
    )


def _as_one_batch(run: RunFound, call: Call, options: Options, count: int) -> Result:
    apart = functools.partial(as_samples, count=count)
    batch = call.with_tensors(*map(apart, call.tensors), kept=call.kept and call.kept.map(apart))
    result = within(run, batch, options, [(batch.query.shape[2], batch.key.shape[2])])
    return result.map(lambda x: as_samples(x, 1))


def within_segments(run: RunFound, call: Call, options: Options) -> Result:
    """Where the sizes show that all are equally long, they run before the offsets are read."""
    segments = call.structure
    assert isinstance(segments, Segments)
    if (opaque := state.why_opaque(*call.tensors, None)) in (FAKE, TRACER, JIT_TRACER):
        raise UsageError(
            f"Varlen attention reads its offsets, which it cannot under {opaque}. "
            "Pad the batch and pass a mask, or use torch.compile."
        )
    count, totals = len(segments.cu_seqlens_q) - 1, (call.query.shape[2], call.key.shape[2])
    read_lengths, call = start_reading(segments, *totals), call.with_mask(None, call.kept)
    longest = tuple(map(min, (segments.max_seqlen_q, segments.max_seqlen_k), totals))
    if not all(0 < total == count * each for total, each in zip(totals, longest, strict=True)):
        return within(run, call, options, read_lengths())
    result, lengths = _as_one_batch(run, call, options, count), read_lengths()
    return result if set(lengths) == {longest} else within(run, call, options, lengths)
