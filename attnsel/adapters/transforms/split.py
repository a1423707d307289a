"""Transforms that run a call in parts: some samples, some heads or some queries at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from attnsel.compat import intercept, state
from attnsel.core.call import Bind, Call, Result, Run, joined
from attnsel.core.spec import CallSpec
from attnsel.masks import convert

BATCH, HEADS, QUERIES = 0, 1, 2
SCORES_AT_ONCE = 2**24


def part(call: Call, dim: int, start: int, stop: int) -> Call:
    """A range of the samples, of the K/V heads with their query heads, or of the queries."""
    group = call.query.shape[1] // call.key.shape[1] if dim == HEADS else 1
    own = (*[slice(None)] * dim, slice(start * group, stop * group))
    shared = () if dim == QUERIES else (*[slice(None)] * dim, slice(start, stop))
    kept = call.kept and call.kept.map(lambda x: x[own])
    found = call.with_tensors(call.query[own], call.key[shared], call.value[shared], kept=kept)
    if call.mask is not None and call.mask.shape[dim] > 1:
        found.mask = call.mask[own]
    return found


def in_halves(
    too_large: Callable[[Call], bool], dims: Sequence[int], run: Run, call: Call
) -> Result:
    """Halve the first of `dims` that can be halved, until no part is too large."""
    sizes = (len(call.query), call.key.shape[1], call.query.shape[2])
    dim = next((each for each in dims if sizes[each] > 1), None)
    if dim is None or not too_large(call):
        return run(call)
    middle = sizes[dim] // 2
    halves = (part(call, dim, *span) for span in ((0, middle), (middle, sizes[dim])))
    return joined([in_halves(too_large, dims, run, half) for half in halves], dim)


def for_query_ranges(bind: Bind, spec: CallSpec) -> Callable[[Call, int, int], Result]:
    """Runs some of a call's queries. They need a mask to be causal, as they do not start at 0."""
    run = bind(spec.with_dense_mask(empty_rows=spec.has_empty_rows) if spec.causal else spec)

    def run_range(call: Call, start: int, stop: int) -> Result:
        some = part(call, QUERIES, start, stop)
        if spec.causal:
            rows = torch.arange(start, start + some.query.shape[2], device=call.key.device)
            some.mask = convert.with_causal(some.mask, rows, call.key)
        return run(some)

    return run_range


def in_query_chunks(bind: Bind, spec: CallSpec) -> Run:
    """Keep a kernel that builds its score matrix to memory that is linear in the length."""
    whole, run_range = bind(spec), for_query_ranges(bind, spec)

    # The tensors are arguments, so that the checkpoint finds their device and repeats its dropout.
    def run_chunk(start: int, stop: int, *tensors: torch.Tensor) -> Result:
        with intercept.not_intercepting(), state.without_autocast():
            return run_range(Call(*tensors), start, stop)  # type: ignore[arg-type]

    def run(call: Call) -> Result:
        batch, heads, length, _ = call.query.shape
        step = max(1, SCORES_AT_ONCE // max(1, batch * heads * call.key.shape[2]))
        if step >= length:
            return whole(call)
        spans = [(start, start + step) for start in range(0, length, step)]
        # Recomputed in backward, or every chunk's scores would be kept. torch.func cannot do that.
        if not call.needs_gradient or state.is_transforming() or state.is_in_dual_level():
            return joined([run_range(call, *span) for span in spans], QUERIES)
        tensors = (*call.tensors, convert.snapshot(call.mask))
        parts = [checkpoint(run_chunk, *span, *tensors, use_reentrant=False) for span in spans]
        return joined(parts, QUERIES)

    return run
