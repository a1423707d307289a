"""Exact ways round the sizes at which kernels overflow an index or a grid."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attnsel.adapters.transforms.layout import packed_copy
from attnsel.adapters.transforms.split import BATCH, HEADS, QUERIES, in_halves
from attnsel.core.request import Request, Result, Run

LARGEST_GRID = 65535
LARGEST_OFFSET = 2**31 - 1


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The offset of a tensor's last element."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def workspace(query: Sequence[int], key: Sequence[int]) -> int:
    """The elements of a backward's largest buffer, whose rows and channels are rounded up."""
    batch, heads, queries, head_dim = query
    return batch * heads * -(-max(queries, key[2]) // 128) * 128 * -(-head_dim // 32) * 32


def within_grid(run: Run, request: Request) -> Result:
    by_heads = functools.partial(in_halves, lambda r: r.query.shape[1] > LARGEST_GRID, [HEADS], run)
    return in_halves(lambda r: len(r.query) > LARGEST_GRID, [BATCH], by_heads, request)


def within_offsets(run: Run, request: Request) -> Result:
    """Split tensors that are too large, and copy views that reach too far."""

    def too_large(part: Request) -> bool:
        return workspace(part.query.shape, part.key.shape) > LARGEST_OFFSET

    def run_packed(part: Request) -> Result:
        far = [span(x.shape, x.stride()) > LARGEST_OFFSET for x in part.tensors]
        tensors = (packed_copy(x) if f else x for x, f in zip(part.tensors, far, strict=True))
        return run(part.with_tensors(*tensors))

    return in_halves(too_large, [BATCH, HEADS], run_packed, request)


def within_score_offsets(run: Run, request: Request) -> Result:
    """Split a call whose mask, mask gradient or dropout has too many elements."""

    def too_large(part: Request) -> bool:
        mask = part.attn_mask
        is_whole = mask is None or mask.requires_grad or part.dropout_p > 0
        rows = (part.query if is_whole or mask is None else mask).shape[:3].numel()
        return rows * (part.key.shape[2] + 8) > LARGEST_OFFSET

    return in_halves(too_large, [QUERIES, BATCH, HEADS], run, request)
