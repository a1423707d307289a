"""Exact ways round the sizes at which kernels overflow an index or a grid."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from attnsel.adapters.transforms.split import BATCH, HEADS, for_query_ranges, in_halves
from attnsel.core.call import Bind, Call, Result, Run, joined, on_each_call
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import packed_copy

LARGEST_GRID = 65535
LARGEST_OFFSET = 2**31 - 1


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The offset of a tensor's last element."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def workspace(query: Sequence[int], key: Sequence[int]) -> int:
    """The elements of a backward's largest buffer, whose rows and channels are rounded up."""
    batch, heads, queries, head_dim = query
    rows: int = torch.sym_max(queries, key[2])
    return batch * heads * -(-rows // 128) * 128 * -(-head_dim // 32) * 32


@on_each_call
def within_grid(run: Run, call: Call) -> Result:
    by_heads = functools.partial(in_halves, lambda x: x.query.shape[1] > LARGEST_GRID, [HEADS], run)
    return in_halves(lambda x: len(x.query) > LARGEST_GRID, [BATCH], by_heads, call)


@on_each_call
def within_offsets(run: Run, call: Call) -> Result:
    """Split tensors that are too large, and copy views that reach too far."""

    def too_large(part: Call) -> bool:
        return workspace(part.query.shape, part.key.shape) > LARGEST_OFFSET

    def near(x: torch.Tensor) -> torch.Tensor:
        return packed_copy(x) if span(x.shape, x.stride()) > LARGEST_OFFSET else x

    def run_packed(part: Call) -> Result:
        return run(part.with_tensors(*map(near, part.tensors), kept=part.kept))

    return in_halves(too_large, [BATCH, HEADS], run_packed, call)


def within_score_offsets(bind: Bind, spec: CallSpec) -> Run:
    """Split a call whose mask, mask gradient or dropout has too many elements."""

    def elements(call: Call) -> int:
        mask = call.mask
        is_whole = mask is None or mask.requires_grad or spec.dropout > 0
        rows = (call.query if is_whole or mask is None else mask).shape[:3].numel()
        return rows * (call.key.shape[2] + 8)

    def bind_in_halves(spec: CallSpec) -> Run:
        """For when a single query is too large."""
        return functools.partial(
            in_halves, lambda x: elements(x) > LARGEST_OFFSET, [BATCH, HEADS], bind(spec)
        )

    whole, run_range = bind(spec), for_query_ranges(bind_in_halves, spec)

    def run(call: Call) -> Result:
        if elements(call) <= LARGEST_OFFSET:
            return whole(call)
        queries = call.query.shape[2]
        step = max(1, queries * LARGEST_OFFSET // elements(call))
        return joined(
            [run_range(call, start, start + step) for start in range(0, queries, step)], 2
        )

    return run
