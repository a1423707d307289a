"""Running a padded call exactly: with the smallest mask, or on the kept keys alone."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from attnsel.core import torch_private
from attnsel.core.backend import Kernel
from attnsel.core.inputs import Inputs, Packed
from attnsel.core.mask_reading import Reading
from attnsel.core.padding import Padding, Way
from attnsel.dispatch.adapt import LARGEST_GRID, run_adapted
from attnsel.dispatch.select import Choice

# Above this many query rows in all heads, one sample fills a GPU on its own.
_ROWS_THAT_FILL = 2**16


class _TakeRows(torch.autograd.Function):
    """index_select, with a backward that is a gather too instead of a slow atomic sum."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, *packing: torch.Tensor) -> torch.Tensor:
        kept, ctx.places, ctx.hidden = packing
        return rows.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient.index_select(0, ctx.places).index_fill_(0, ctx.hidden, 0), None, None, None


def _tokens(tensor: torch.Tensor) -> torch.Tensor:
    """[B * S, H, D], which is a view of what most models send."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _kept_tokens(tensor: torch.Tensor, padding: Padding) -> torch.Tensor:
    rows, packing = _tokens(tensor).flatten(1), padding.packing(len(tensor))
    if torch_private.is_transforming():  # torch.func knows only torch's own op
        rows = rows.index_select(0, packing[0])
    else:
        rows = _TakeRows.apply(rows, *packing)  # type: ignore[no-untyped-call]
    return rows.view(len(rows), tensor.shape[1], tensor.shape[3])


def _kept_parts(tensor: torch.Tensor, padding: Padding) -> list[torch.Tensor]:
    """The kept keys of each sample, or of the whole batch if its samples agree."""
    counts = padding.counts
    if padding.starts is not None:
        parts = [tensor] if len(counts) == 1 else tensor.split(1)
        return [x.narrow(2, *span) for x, *span in zip(parts, padding.starts, counts, strict=True)]
    tokens = _kept_tokens(tensor, padding)
    if len(counts) == 1:
        return [tokens.view(len(tensor), counts[0], *tokens.shape[1:]).transpose(1, 2)]
    return [part[None].transpose(1, 2) for part in tokens.split(counts)]


def _run_split(kernel: Kernel, inputs: Inputs, padding: Padding) -> torch.Tensor:
    keys, values = _kept_parts(inputs.key, padding), _kept_parts(inputs.value, padding)
    if len(keys) == 1:
        return run_adapted(kernel, inputs.with_tensors(inputs.query, keys[0], values[0]))
    # Split and joined as [B, S, H, D], so that the result and the gradient need no other copy.
    queries = (part.transpose(1, 2) for part in inputs.query.transpose(1, 2).split(1))
    samples = (inputs.with_tensors(*each) for each in zip(queries, keys, values, strict=True))
    return torch.cat([run_adapted(kernel, each).transpose(1, 2) for each in samples]).transpose(
        1, 2
    )


def _run_packed(kernel: Kernel, padding: Padding, inputs: Inputs) -> torch.Tensor:
    assert kernel.run_packed is not None
    batch, _, queries, _ = inputs.query.shape
    packed = Packed(
        _tokens(inputs.query),
        _kept_tokens(inputs.key, padding),
        _kept_tokens(inputs.value, padding),
        padding.offsets((queries,) * batch),
        padding.offsets(padding.counts),
        queries,
        max(padding.counts),
        inputs.dropout_p,
        inputs.scale,
    )
    output = kernel.run_packed(packed)
    return output.view(batch, queries, *output.shape[1:]).transpose(1, 2)


def ways(choice: Choice, inputs: Inputs, reading: Reading) -> list[Way]:
    """How this backend can run the call, with the likeliest to be fastest first."""
    kernel, padding = choice.kernel, reading.padding
    assert kernel is not None
    if padding is None or not padding.hides_keys or kernel.key_padding:
        return ["mask"]
    found: list[Way] = ["split"]
    if kernel.run_packed is not None and 1 < len(padding.counts) <= LARGEST_GRID:
        fills = inputs.query.shape[1] * inputs.query.shape[2] >= _ROWS_THAT_FILL
        found.insert(fills, "pack")
    if choice.dense_mask:
        found.insert(0 if kernel.plans_lengths else len(found), "mask")
    return found


def run_masked(kernel: Kernel, way: Way, inputs: Inputs, reading: Reading) -> torch.Tensor:
    padding = reading.padding
    if padding is None:
        return run_adapted(kernel, inputs, reading.empty_rows)
    if way == "mask":
        output = run_adapted(kernel, inputs._replace(mask=padding.mask), empty_rows=False)
    elif way == "split":
        output = _run_split(kernel, inputs, padding)
    else:
        packing = replace(kernel, run=functools.partial(_run_packed, kernel, padding))
        output = run_adapted(packing, inputs)
    return output if padding.kept_rows is None else torch.where(padding.kept_rows, output, 0.0)
