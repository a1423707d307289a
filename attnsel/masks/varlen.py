"""Sequences that lie end to end, as batched calls that every backend can run.

Such a call has [1, H, tokens, D] tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.call import SPLIT, Call, Options, Result, Run, RunPart
from attnsel.core.errors import UsageError
from attnsel.core.spec import FAKE, JIT_TRACER, TRACER
from attnsel.core.tensors import tokens_of
from attnsel.masks.segments import Lengths, Segments, start_reading

# Of the queries, and of the keys. With more, waiting for the lengths costs less than the padding.
_MOST_PADDING = 1.5


def _end_to_end(results: Sequence[Result], join: Callable[..., torch.Tensor]) -> Result:
    """`join` takes the results' tokens, and gives those of the whole call."""

    def whole(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return join(*map(tokens_of, tensors))[None].transpose(1, 2)

    lses = [each.lse for each in results if each.lse is not None]
    return Result(
        whole([each.out for each in results]), whole(lses) if len(lses) == len(results) else None
    )


class _Side(NamedTuple):
    """The queries or the keys, as a batch of `longest` tokens for each sequence."""

    offsets: torch.Tensor
    tokens: int
    longest: int

    @property
    def slots(self) -> int:
        return (len(self.offsets) - 1) * self.longest

    @property
    def is_even(self) -> bool:
        """The sizes alone show that all sequences are equally long."""
        return self.slots == self.tokens

    @property
    def is_nearly_even(self) -> bool:
        return 0 < self.tokens <= self.slots <= _MOST_PADDING * self.tokens

    def _places(self) -> torch.Tensor:
        return self.offsets[:-1, None] + torch.arange(self.longest, device=self.offsets.device)

    def kept(self) -> torch.Tensor:
        """Bool [sequences, longest]."""
        return self._places() < self.offsets[1:, None]

    # The offsets are not checked yet, so every index is clamped.
    def padded(self, tensor: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
        """With zeros for what is not `kept`, so that no NaN crosses between sequences."""
        rows = tokens_of(tensor)
        if not self.is_even:
            rows = rows.index_select(0, self._places().clamp(0, self.tokens - 1).flatten())
        rows = rows.unflatten(0, (-1, self.longest))
        if kept is not None:
            rows = torch.where(kept.view(*kept.shape, *[1] * (rows.dim() - 2)), rows, 0.0)
        return rows.transpose(1, 2)

    def unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        if self.is_even:
            return rows
        tokens = torch.arange(self.tokens, device=rows.device)
        sequence = torch.bucketize(tokens, self.offsets[1:-1].contiguous(), right=True)
        index = sequence * self.longest + tokens - self.offsets[sequence]
        return rows.index_select(0, index.clamp(0, self.slots - 1))


def _as_one_batch(run: Run, call: Call, queries: _Side, keys: _Side) -> Result:
    rows = None if queries.is_even else queries.kept()
    columns = None if keys.is_even else keys.kept()
    mask = None if columns is None else columns[:, None, None]
    if rows is not None:  # no query sees the keys of a sequence that has none
        columns = rows[:, :1] if columns is None else rows[:, :1] & columns
    kept = call.kept and call.kept.map(lambda x: queries.padded(x, rows))
    query, (key, value) = queries.padded(call.query, rows), call.tensors[1:]
    batch = Call(query, keys.padded(key, columns), keys.padded(value, columns), mask, kept=kept)
    return _end_to_end([run(batch)], queries.unpadded)


def _by_length(run: Run, call: Call, lengths: Lengths) -> Result:
    """One call for all the sequences of the same lengths. Tokens after the last get zeros."""
    rows, columns = zip(*lengths, strict=True)
    lengths = [*lengths, (call.query.shape[2] - sum(rows), 0)]
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, length in enumerate(lengths):
        if length[0]:
            groups[length].append(index)
    if not groups:
        return run(Call(*call.tensors))

    def batches(tensor: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
        parts = tokens_of(tensor).split([*sizes, tensor.shape[2] - sum(sizes)])
        picked = ([parts[index] for index in members] for members in groups.values())
        return [(torch.stack(x) if len(x) > 1 else x[0][None]).transpose(1, 2) for x in picked]

    def in_order(*outputs: torch.Tensor) -> torch.Tensor:
        parts: dict[int, torch.Tensor] = {}
        for members, output in zip(groups.values(), outputs, strict=True):
            parts.update(zip(members, output.chunk(len(members)), strict=True))
        return torch.cat([parts[index] for index in sorted(parts)])

    key, value = (x[:, :, : sum(columns)] for x in call.tensors[1:])
    sides = (batches(call.query, rows), batches(key, columns), batches(value, columns))
    calls = [Call(*tensors) for tensors in zip(*sides, strict=True)]
    if call.kept is not None and call.kept.lse is not None:
        kept = (batches(call.kept.out, rows), batches(call.kept.lse, rows))
        for each, out, lse in zip(calls, *kept, strict=True):
            each.kept = Result(out, lse)
    return _end_to_end([run(each) for each in calls], in_order)


def within_segments(run_part: RunPart, call: Call, options: Options) -> Result:
    """Where little padding is needed, the call is launched before its offsets are read."""

    def run(part: Call) -> Result:
        return run_part(part, options.after(SPLIT))

    segments = call.structure
    assert isinstance(segments, Segments)
    if (opaque := state.why_opaque(*call.tensors, None)) in (FAKE, TRACER, JIT_TRACER):
        raise UsageError(
            f"Varlen attention reads its offsets, which it cannot under {opaque}. "
            "Pad the batch and pass a mask, or use torch.compile."
        )
    rows, columns = call.query.shape[2], call.key.shape[2]
    queries = _Side(segments.cu_seqlens_q, rows, min(segments.max_seqlen_q, rows))
    keys = _Side(segments.cu_seqlens_k, columns, min(segments.max_seqlen_k, columns))
    read_lengths = start_reading(segments, rows, columns)
    may_pad = (
        queries.offsets.device == keys.offsets.device == call.query.device
        and options.window is None  # it is aligned with each sequence's end
        and (keys.is_even or not options.is_causal)  # few kernels take that beside a mask
    )
    if not all(each.is_nearly_even and (each.is_even or may_pad) for each in (queries, keys)):
        return _by_length(run, call, read_lengths())
    result, lengths = _as_one_batch(run, call, queries, keys), read_lengths()
    has_all_tokens = [*map(sum, zip(*lengths, strict=True))] == [rows, columns]
    return result if has_all_tokens else _by_length(run, call, lengths)
