"""Reading and checking the offsets of sequences that lie end to end."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from attnsel.compat import state
from attnsel.core.call import Structure
from attnsel.core.errors import UsageError

Lengths = list[tuple[int, int]]
"""Each sequence's queries and keys."""


@dataclass
class Segments(Structure):
    """Where the sequences of a varlen call start. None attends to another."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    may_end_early: bool = False
    """Tokens may follow the last offset, as in flash-attn. They belong to no sequence."""
    form = "segments"

    def lengths(self) -> dict[str, object]:
        """The offsets and lengths as keywords, which every version of flash-attn spells alike."""
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        return {name: getattr(self, name) for name in names}


def require_well_formed(segments: Segments) -> None:
    """All that shows without the offsets' values. Traceable."""
    for side, offsets in (("q", segments.cu_seqlens_q), ("k", segments.cu_seqlens_k)):
        if not isinstance(offsets, torch.Tensor):
            raise UsageError(f"cu_seqlens_{side} is a {type(offsets).__name__}; pass a tensor.")
        if offsets.dtype not in (torch.int32, torch.int64):
            raise UsageError(f"cu_seqlens_{side} is {offsets.dtype}; pass int32 or int64.")
        if offsets.dim() != 1 or len(offsets) < 2:
            raise UsageError(
                f"cu_seqlens_{side} has shape {list(offsets.shape)}; pass 0 and then where "
                "each sequence ends, as [sequences + 1]."
            )
    if len(segments.cu_seqlens_q) != len(segments.cu_seqlens_k):
        raise UsageError(
            f"cu_seqlens_q has {len(segments.cu_seqlens_q)} offsets and cu_seqlens_k has "
            f"{len(segments.cu_seqlens_k)}; both must describe the same sequences."
        )


def _lengths(
    side: str, offsets: list[int], total: int, longest: int, may_end_early: bool
) -> list[int]:
    name, tensor = f"cu_seqlens_{side}", "query" if side == "q" else "key"
    if offsets[0] != 0 or offsets[-1] > total or (offsets[-1] < total and not may_end_early):
        raise UsageError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}, and {tensor} has {total} tokens; "
            f"pass 0 and then the running sum of the lengths, which ends at {total}."
        )
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    if (shortest := min(lengths)) < 0:
        start = offsets[lengths.index(shortest)]
        raise UsageError(
            f"{name} falls from {start} to {start + shortest}; pass the running sum of the lengths."
        )
    if max(lengths) > longest:
        raise UsageError(
            f"max_seqlen_{side} is {longest}, and {name} holds a sequence of {max(lengths)}; "
            "pass the longest length."
        )
    return lengths


def start_reading(segments: Segments, queries: int, keys: int) -> Callable[[], Lengths]:
    """Queue the offsets' copy to the host. The function returned waits for it, and checks them.

    Work that is queued in between keeps the GPU busy during that wait.
    """
    sources = (segments.cu_seqlens_q, segments.cu_seqlens_k)
    if any(state.is_capturing(x.device) for x in sources):
        raise UsageError(
            "attnsel checks cu_seqlens on the host, which a CUDA graph cannot repeat. "
            "Capture the call with its offsets on the CPU."
        )
    with state.without_dispatch_modes():
        copies = [x.to("cpu", non_blocking=x.is_cuda) for x in sources]
    devices = {x.device for x in sources if x.is_cuda}
    events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def finish() -> Lengths:
        for event in events:
            event.synchronize()
        with state.isolated():
            offsets_q, offsets_k = (x.tolist() for x in copies)
        lengths_q = _lengths("q", offsets_q, queries, segments.max_seqlen_q, segments.may_end_early)
        lengths_k = _lengths("k", offsets_k, keys, segments.max_seqlen_k, segments.may_end_early)
        return list(zip(lengths_q, lengths_k, strict=True))

    return finish
