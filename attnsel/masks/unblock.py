"""The strategies for runs of keys: a call for each block, one varlen call, or the mask's edges."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attnsel.core.call import Bind, Call, Measured, Result, Run, joined
from attnsel.core.spec import RUNS_IN_A_ROW, BlockSpec, CallSpec, MaskSpec, dense_strides
from attnsel.core.tensors import as_samples
from attnsel.masks.blocks import Batch
from attnsel.masks.padding import upload
from attnsel.masks.runs import Runs, runs_of
from attnsel.masks.segments import Segments
from attnsel.masks.tokens import Tokens

_SEQUENCE_MAJOR = (0, 2, 1, 3)
_LARGEST_MASK = 2**26


def is_masked(block: BlockSpec, takes_masks: bool) -> bool:
    """A flat causal block would be mostly padding as a square."""
    is_flat = block.keys > 2 * block.rows and block.rows * block.keys <= _LARGEST_MASK
    return block.shape == "band" or (block.shape == "causal" and is_flat and takes_masks)


def block_spec(spec: CallSpec, block: BlockSpec, takes_masks: bool) -> CallSpec:
    """The call that the kernel gets."""
    assert spec.blocks is not None
    batch, mask = spec.query_shape[0] // spec.blocks.samples * block.count, None
    if is_masked(block, takes_masks):
        mask = MaskSpec("dense", (1, 1, block.rows, block.keys), torch.bool)
    causal = block.shape == "causal" and mask is None
    fields: dict[str, Any] = {"mask": mask, "causal": causal}
    rows = block.keys if causal else block.rows
    sides = [
        (rows, block.rows_are_view and rows == block.rows),
        *[(block.keys, block.keys_are_view)] * 2,
    ]
    for name, (length, is_view) in zip(("query", "key", "value"), sides, strict=True):
        _, heads, _, dim = getattr(spec, f"{name}_shape")
        shape = fields[f"{name}_shape"] = (batch, heads, length, dim)
        if not is_view:
            fields[f"{name}_strides"] = dense_strides(shape, _SEQUENCE_MAJOR)
    return spec._replace(**fields)


def _run_batch(run: Run, batch: Batch, call: Call, takes_masks: bool) -> Result:
    block, size = batch.spec, len(call.query)

    def picked(tokens: Tokens, tensor: torch.Tensor) -> torch.Tensor:
        if block.count == 1:
            return tokens.of(tensor)
        rows = tokens.of(tensor).transpose(1, 2).contiguous()
        return rows.view(
            size * block.count, tokens.count // block.count, *rows.shape[2:]
        ).transpose(1, 2)

    key, value = (picked(batch.keys, x) for x in call.tensors[1:])
    part = Call(picked(batch.rows, call.query), key, value)
    if is_masked(block, takes_masks):
        part.mask = batch.first.mask(call.query.device)[None, None]
    elif block.shape == "causal" and (extra := block.keys - block.rows):
        longer = F.pad(part.query.transpose(1, 2), (0, 0, 0, 0, extra, 0))
        part.query = longer.contiguous().transpose(1, 2)
        return run(part).map(lambda x: x[:, :, extra:])
    part.kept = call.kept and call.kept.map(lambda x: picked(batch.rows, x))
    if block.count == 1:
        return run(part)
    return run(part).map(lambda x: as_samples(x, size))


def _measured(results: Sequence[Result]) -> Measured | None:
    """Each block is checked by itself."""
    parts = [each.measured for each in results if each.measured is not None]
    if not parts:
        return None
    whole = Measured(torch.cat([each.verdicts for each in parts if each.verdicts is not None]))
    densities = [each.densities.flatten() for each in parts if each.densities is not None]
    whole.densities = torch.cat(densities) if densities else None

    def on_backward(verdicts: torch.Tensor) -> None:
        if whole.on_backward is not None:
            whole.on_backward(verdicts)

    for each in parts:
        each.on_backward = each.on_backward or on_backward
    return whole


def run_blocks(run_of: Callable[[BlockSpec], Run], takes_masks: bool, call: Call) -> Result:
    blocks, parts, samples = runs_of(call).blocks, [], []
    size = len(call.query) // len(blocks.samples)
    inputs = zip(*(x.split(size) if size < len(x) else [x] for x in call.tensors), strict=True)
    for batches, order, tensors in zip(blocks.batches, blocks.orders, inputs, strict=True):
        own = call.with_tensors(*tensors, kept=call.kept if size == len(call.query) else None)
        results = [_run_batch(run_of(each.spec), each, own, takes_masks) for each in batches]
        parts += results
        samples.append(joined(results, 2).map(order.of))
    result = joined(samples, 0)
    return Result(result.out, result.lse, measured=_measured(parts))


def by_blocks(takes_masks: bool, bind: Bind, spec: CallSpec) -> Run:
    assert spec.blocks is not None
    runs = {each: bind(block_spec(spec, each, takes_masks)) for each in spec.blocks.kinds}
    return lambda call: run_blocks(runs.__getitem__, takes_masks, call)


def without_tensor(bind: Bind, spec: CallSpec) -> Run:
    run = bind(spec._replace(mask=None, causal=False))
    return lambda call: run(Call(*call.tensors, None, call.structure, call.kept))


def edges_spec(spec: CallSpec) -> CallSpec:
    shape = (spec.query_shape[0], 1, spec.queries, 2 * RUNS_IN_A_ROW)
    return spec._replace(mask=MaskSpec("dense", shape, torch.int32), causal=False)


def on_edges(bind: Bind, spec: CallSpec) -> Run:
    """For a kernel that skips hidden tiles, and gives zeros for a row that sees no key."""
    run, batch = bind(edges_spec(spec)), spec.query_shape[0]
    return lambda call: run(
        Call(*call.tensors, runs_of(call).edges(batch), call.structure, call.kept)
    )


class _Packed(NamedTuple):
    """Among the tokens of all samples."""

    rows: Tokens
    keys: Tokens
    segments: Segments
    order: Tokens
    """Of those rows, followed by the rows that see no key."""


def _packed(runs: Runs, batch: int, queries: int) -> _Packed:
    def moved(spans: list[range], by: int) -> list[range]:
        return [range(each.start + by, each.stop + by) for each in spans]

    rows, keys, blind, sizes = [], [], [], []
    for sample, blocks in zip(range(batch), itertools.cycle(runs.blocks.samples), strict=False):
        for block in blocks:
            if block.keys:
                rows += moved(block.rows, sample * queries)
                keys += moved(block.keys, sample * runs.keys)
                sizes.append(block.sizes)
            else:
                blind += moved(block.rows, sample * queries)
    lengths = torch.tensor([(0, 0), *sizes], device="cpu").T
    cu_q, cu_k = (upload(each.cumsum(0).int(), runs.device) for each in lengths)
    segments = Segments(cu_q, cu_k, *lengths.amax(1).tolist())
    seeing, seen, others = (Tokens(each, runs.device) for each in (rows, keys, blind))
    return _Packed(seeing, seen, segments, Tokens.undoing([seeing, others]))


def in_one_varlen_call(causal: bool, bind: Bind, spec: CallSpec) -> Run:
    """Such a kernel's `causal` is aligned with each sequence's end, as a block's is."""
    run = bind(spec._replace(causal=causal))

    def transformed(call: Call) -> Result:
        runs, (batch, _, queries, _) = runs_of(call), call.query.shape
        packed = runs.lowered(("packed", batch), lambda: _packed(runs, batch, queries))

        def picked(tokens: Tokens, tensor: torch.Tensor) -> torch.Tensor:
            return tokens.of(as_samples(tensor, 1))

        def in_order(found: torch.Tensor) -> torch.Tensor:
            if blind := batch * queries - packed.rows.count:
                zeros = found.new_zeros(1, blind, found.shape[1], *found.shape[3:])
                found = torch.cat([found.transpose(1, 2), zeros], 1).transpose(1, 2)
            return as_samples(packed.order.of(found), batch)

        kept = call.kept and call.kept.map(lambda x: picked(packed.rows, x))
        key, value = (picked(packed.keys, x) for x in call.tensors[1:])
        return run(
            Call(picked(packed.rows, call.query), key, value, None, packed.segments, kept)
        ).map(in_order)

    return transformed
