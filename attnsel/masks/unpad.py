"""The strategies for padding that has been read: a key mask, or the kept keys alone."""

from __future__ import annotations

import operator
from typing import Any, Literal

import torch
import torch.nn.functional as F

from attnsel.compat import state
from attnsel.core.call import Bind, Call, Result, Run, joined
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import tokens_of
from attnsel.masks.padding import Padding
from attnsel.masks.runs import runs_of
from attnsel.masks.segments import Segments

Strategy = Literal["mask", "unpad", "varlen", "blocks", "tiles"]
"""The kernel gets a mask, each sample's kept keys, all of them end to end, each block, or edges."""


class _Gather(torch.autograd.Function):
    """index_select, with a backward that is a gather too instead of a slow atomic sum."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        kept, ctx.places, ctx.hidden = indices
        return rows.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient.index_select(0, ctx.places).index_fill_(0, ctx.hidden, 0), None, None, None


def _padding_of(call: Call) -> Padding:
    padding = runs_of(call).padding
    assert padding is not None
    return padding


def _kept_tokens(tensor: torch.Tensor, padding: Padding) -> torch.Tensor:
    rows, indices = tokens_of(tensor).flatten(1), padding.indices(len(tensor))
    if state.is_transforming():  # torch.func knows only torch's own op
        rows = rows.index_select(0, indices[0])
    else:
        rows = _Gather.apply(rows, *indices)  # type: ignore[no-untyped-call]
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


def kernel_spec(spec: CallSpec, strategy: Strategy) -> CallSpec:
    """The call as the kernel gets it, once the strategy has dealt with any padding."""
    if spec.mask is None or spec.mask.padding is None:
        return spec
    keeps_mask = strategy == "mask" and spec.mask.kind == "padding"
    return spec._replace(mask=spec.mask._replace(padding=None) if keeps_mask else None)


def with_key_mask(bind: Bind, spec: CallSpec) -> Run:
    run, hides_keys = bind(kernel_spec(spec, "mask")), spec.mask_kind == "padding"
    return lambda call: run(
        call.with_mask(_padding_of(call).tensor if hides_keys else None, call.kept)
    )


def on_kept_keys(bind: Bind, spec: CallSpec) -> Run:
    run = bind(kernel_spec(spec, "unpad"))

    def transformed(call: Call) -> Result:
        padding, kept = _padding_of(call), call.kept
        keys, values = _kept_parts(call.key, padding), _kept_parts(call.value, padding)
        if len(keys) == 1:
            return run(Call(call.query, keys[0], values[0], kept=kept))
        # Split as [B, S, H, D], so that the gradient needs no other copy.
        queries = [part.transpose(1, 2) for part in call.query.transpose(1, 2).split(1)]
        results = []
        for index, tensors in enumerate(zip(queries, keys, values, strict=True)):
            own = kept and kept.map(operator.itemgetter(slice(index, index + 1)))
            results.append(run(Call(*tensors, kept=own)))
        return joined(results, 0)

    return transformed


def end_to_end(bind: Bind, spec: CallSpec) -> Run:
    """For a varlen kernel."""
    run = bind(kernel_spec(spec, "varlen"))

    def transformed(call: Call) -> Result:
        padding, (batch, _, queries, _) = _padding_of(call), call.query.shape
        offsets = padding.cu_seqlens((queries,) * batch), padding.cu_seqlens(padding.counts)
        tokens = (tokens_of(call.query), *(_kept_tokens(x, padding) for x in call.tensors[1:]))
        query, key, value = (x[None].transpose(1, 2) for x in tokens)
        kept = call.kept and call.kept.map(lambda x: tokens_of(x)[None].transpose(1, 2))
        segments = Segments(*offsets, queries, max(padding.counts))
        result = run(Call(query, key, value, None, segments, kept))
        return result.map(lambda x: tokens_of(x).unflatten(0, (batch, queries)).transpose(1, 2))

    return transformed


def _on_first_key(call: Call, spec: CallSpec) -> Result:
    """With one key, the result is that key's value."""
    groups = call.query.shape[1] // call.key.shape[1]
    key, out = (x[:, :, :1].repeat_interleave(groups, 1) for x in (call.key, call.value))
    if spec.dropout:
        out = out * F.dropout(torch.ones_like(call.query[..., :1]), spec.dropout)
    if not spec.return_lse:
        return Result(out)
    logits = call.query.detach().float() @ key.detach().float().mT
    return Result(out, logits[..., 0] * spec.softmax_scale)


def fill_padded_queries(bind: Bind, spec: CallSpec) -> Run:
    """A padded query sees no key and gives zeros, or, in token refiners, the first key alone."""
    run = bind(spec)

    def transformed(call: Call) -> Result:
        if not _padding_of(call).hides_rows:
            return run(call)
        ordinary, first_only = _padding_of(call).row_kinds
        found = run(
            call.with_tensors(*call.tensors, kept=call.kept and call.kept.only_rows(ordinary))
        )
        found.out = torch.where(ordinary, found.out, 0.0)
        if found.lse is not None:
            found.lse = torch.where(ordinary[..., 0], found.lse, -torch.inf)
        if first_only is not None:
            first = _on_first_key(call, spec)
            found.out = torch.where(first_only, first.out, found.out)
            if found.lse is not None and first.lse is not None:
                found.lse = torch.where(first_only[..., 0], first.lse, found.lse)
        return found

    return transformed
