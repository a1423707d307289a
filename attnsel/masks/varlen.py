"""Sequences that lie end to end, as batched calls that every backend can run.

Such a request has [1, H, tokens, D] tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.errors import UsageError
from attnsel.core.request import Request, Result, Run
from attnsel.core.spec import FAKE, JIT_TRACER, TRACER
from attnsel.masks.segments import Lengths, start_reading
from attnsel.masks.types import Dense

# Of the queries, and of the keys. With more, waiting for the lengths costs less than the padding.
_MOST_PADDING = 1.5


def _tokens(tensor: torch.Tensor) -> torch.Tensor:
    """[B * S, H, ...] from [B, H, S, ...]."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _end_to_end(results: Sequence[Result], join: Callable[..., torch.Tensor]) -> Result:
    """`join` takes the results' tokens, and gives those of the whole call."""

    def whole(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return join(*map(_tokens, tensors))[None].transpose(1, 2)

    lses = [each.lse for each in results if each.lse is not None]
    return Result(whole([each.out for each in results]), whole(lses) if lses else None)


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
        return (self._places() < self.offsets[1:, None])[:, None, None]

    # The offsets are not checked yet, so every index is clamped.
    def padded(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """A sequence is padded with its own last token, so that another's NaN cannot reach it."""
        rows = [_tokens(x) for x in tensors]
        if not self.is_even:
            index = self._places().minimum(self.offsets[1:, None] - 1).clamp(0, self.tokens - 1)
            rows = [x.index_select(0, index.flatten()) for x in rows]
        return [x.unflatten(0, (-1, self.longest)).transpose(1, 2) for x in rows]

    def unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        if self.is_even:
            return rows
        tokens = torch.arange(self.tokens, device=rows.device)
        sequence = torch.bucketize(tokens, self.offsets[1:-1].contiguous(), right=True)
        index = sequence * self.longest + tokens - self.offsets[sequence]
        return rows.index_select(0, index.clamp(0, self.slots - 1))


def _as_one_batch(run: Run, request: Request, queries: _Side, keys: _Side) -> Result:
    batch = request.with_tensors(*queries.padded(request.query), *keys.padded(*request.tensors[1:]))
    batch.mask = None if keys.is_even else Dense(keys.kept())
    return _end_to_end([run(batch)], queries.unpadded)


def _by_length(run: Run, request: Request, lengths: Lengths) -> Result:
    """One call for all the sequences of the same lengths."""
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, length in enumerate(lengths):
        if length[0]:
            groups[length].append(index)
    if not groups:
        return run(request)
    rows, columns = zip(*lengths, strict=True)
    sizes = zip(request.tensors, (rows, columns, columns), strict=True)
    sequences = [_tokens(x).split(size) for x, size in sizes]

    def batch(parts: Sequence[torch.Tensor], members: list[int]) -> torch.Tensor:
        picked = [parts[index] for index in members]
        return (torch.stack(picked) if len(picked) > 1 else picked[0][None]).transpose(1, 2)

    def in_order(*outputs: torch.Tensor) -> torch.Tensor:
        parts: dict[int, torch.Tensor] = {}
        for members, output in zip(groups.values(), outputs, strict=True):
            parts.update(zip(members, output.chunk(len(members)), strict=True))
        return torch.cat([parts[index] for index in sorted(parts)])

    calls = (request.with_tensors(*(batch(x, each) for x in sequences)) for each in groups.values())
    return _end_to_end([run(call) for call in calls], in_order)


def within_segments(run: Run, request: Request) -> Result:
    """Where little padding is needed, the call is launched before its offsets are read."""
    segments, request = request.segments, replace(request, segments=None)
    assert segments is not None
    if (opaque := state.why_opaque(*request.tensors, None)) in (FAKE, TRACER, JIT_TRACER):
        raise UsageError(
            f"Varlen attention reads its offsets, which it cannot under {opaque}. "
            "Pad the batch and pass a mask, or use torch.compile."
        )
    rows, columns = request.query.shape[2], request.key.shape[2]
    queries = _Side(segments.cu_seqlens_q, rows, min(segments.max_seqlen_q, rows))
    keys = _Side(segments.cu_seqlens_k, columns, min(segments.max_seqlen_k, columns))
    read_lengths = start_reading(segments, rows, columns)
    may_pad = (
        queries.offsets.device == keys.offsets.device == request.query.device
        and request.window is None  # it is aligned with each sequence's end
        and (keys.is_even or not request.is_causal)  # few kernels take that beside a mask
    )
    if not all(each.is_nearly_even and (each.is_even or may_pad) for each in (queries, keys)):
        return _by_length(run, request, read_lengths())
    result = _as_one_batch(run, request, queries, keys)
    read_lengths()
    return result
