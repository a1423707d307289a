"""Transforms that run a call in parts: some samples, some heads or some queries at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from attnsel.compat import intercept, state
from attnsel.core.request import Request, Result, Run, joined
from attnsel.masks import convert
from attnsel.masks.types import Dense

BATCH, HEADS, QUERIES = 0, 1, 2
SCORES_AT_ONCE = 2**24


def part(request: Request, dim: int, start: int, stop: int) -> Request:
    """A range of the samples, of the K/V heads with their query heads, or of the queries."""
    group = request.query.shape[1] // request.key.shape[1] if dim == HEADS else 1
    own = (*[slice(None)] * dim, slice(start * group, stop * group))
    shared = () if dim == QUERIES else (*[slice(None)] * dim, slice(start, stop))
    found = request.with_tensors(request.query[own], request.key[shared], request.value[shared])
    if request.mask is not None and request.mask.tensor.shape[dim] > 1:
        found.mask = Dense(request.mask.tensor[own], request.mask.empty_rows)
    if dim == QUERIES and request.is_causal:
        mask = convert.with_causal(found.attn_mask, range(start, stop), request.key)
        found.mask, found.is_causal = Dense(mask), False
    return found


def in_halves(
    too_large: Callable[[Request], bool], dims: Sequence[int], run: Run, request: Request
) -> Result:
    """Halve the first of `dims` that can be halved, until no part is too large."""
    sizes = (len(request.query), request.key.shape[1], request.query.shape[2])
    dim = next((each for each in dims if sizes[each] > 1), None)
    if dim is None or not too_large(request):
        return run(request)
    middle = sizes[dim] // 2
    halves = (part(request, dim, *span) for span in ((0, middle), (middle, sizes[dim])))
    return joined([in_halves(too_large, dims, run, half) for half in halves], dim)


def in_query_chunks(run: Run, request: Request) -> Result:
    """Keep a kernel that builds its score matrix to memory that is linear in the length."""
    batch, heads, length, _ = request.query.shape
    step = max(1, SCORES_AT_ONCE // max(1, batch * heads * request.key.shape[2]))
    if step >= length:
        return run(request)

    # The tensors are arguments, so that the checkpoint finds their device and repeats its dropout.
    def run_chunk(start: int, *tensors: torch.Tensor) -> Result:
        chunk = part(request.with_tensors(*tensors), QUERIES, start, min(start + step, length))
        with intercept.not_intercepting(), state.without_autocast():
            return run(chunk)

    starts = range(0, length, step)
    # Recomputed in backward, or every chunk's scores would be kept. torch.func cannot do that.
    if request.needs_gradient and not state.is_transforming() and not state.is_in_dual_level():
        parts = [checkpoint(run_chunk, s, *request.tensors, use_reentrant=False) for s in starts]
    else:
        parts = [run_chunk(start, *request.tensors) for start in starts]
    return joined(parts, QUERIES)
