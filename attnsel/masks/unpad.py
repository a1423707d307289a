"""The strategies for padding that has been read: a key mask, or the kept keys alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F

from attnsel.compat import state
from attnsel.core.request import Request, Result, Run, Varlen, joined
from attnsel.masks.types import KeyMask, Padding

Strategy = Literal["mask", "unpad", "varlen"]
"""Give the kernel a mask, or the kept keys a sample at a time, or all of them end to end."""


class _Gather(torch.autograd.Function):
    """index_select, with a backward that is a gather too instead of a slow atomic sum."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        kept, ctx.places, ctx.hidden = indices
        return rows.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient.index_select(0, ctx.places).index_fill_(0, ctx.hidden, 0), None, None, None


def _padding_of(request: Request) -> Padding:
    assert isinstance(request.mask, Padding)
    return request.mask


def _tokens(tensor: torch.Tensor) -> torch.Tensor:
    """[B * S, H, D], which is a view of what most models send."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _kept_tokens(tensor: torch.Tensor, padding: Padding) -> torch.Tensor:
    rows, indices = _tokens(tensor).flatten(1), padding.indices(len(tensor))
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


def with_key_mask(run: Run, request: Request) -> Result:
    padding = _padding_of(request)
    mask = KeyMask(padding.tensor, empty_rows=False) if padding.kind == "padding" else None
    return run(replace(request, mask=mask))


def on_kept_keys(run: Run, request: Request) -> Result:
    padding = _padding_of(request)
    keys, values = _kept_parts(request.key, padding), _kept_parts(request.value, padding)
    queries = [request.query]
    if len(keys) > 1:  # split as [B, S, H, D], so that the gradient needs no other copy
        queries = [part.transpose(1, 2) for part in request.query.transpose(1, 2).split(1)]
    samples = (
        replace(request, query=query, key=key, value=value, mask=None)
        for query, key, value in zip(queries, keys, values, strict=True)
    )
    return joined([run(sample) for sample in samples], 0)


def run_varlen(kernel: Callable[[Varlen], torch.Tensor], request: Request) -> Result:
    padding = _padding_of(request)
    batch, _, queries, _ = request.query.shape
    out = kernel(
        Varlen(
            query=_tokens(request.query),
            key=_kept_tokens(request.key, padding),
            value=_kept_tokens(request.value, padding),
            cu_seqlens_q=padding.cu_seqlens((queries,) * batch),
            cu_seqlens_k=padding.cu_seqlens(padding.counts),
            max_seqlen_q=queries,
            max_seqlen_k=max(padding.counts),
            dropout_p=request.dropout_p,
            scale=request.softmax_scale,
        )
    )
    return Result(out.view(batch, queries, *out.shape[1:]).transpose(1, 2))


def _on_first_key(request: Request) -> Result:
    """With one key, the result is that key's value."""
    groups = request.query.shape[1] // request.key.shape[1]
    key, out = (x[:, :, :1].repeat_interleave(groups, 1) for x in (request.key, request.value))
    if request.dropout_p:
        out = out * F.dropout(torch.ones_like(request.query[..., :1]), request.dropout_p)
    if not request.return_lse:
        return Result(out)
    logits = request.query.detach().float() @ key.detach().float().mT
    return Result(out, logits[..., 0] * request.softmax_scale)


def fill_padded_queries(run: Run, request: Request) -> Result:
    """A padded query sees no key and gives zeros, or, in token refiners, the first key alone."""
    padding, result = _padding_of(request), run(request)
    if not padding.hides_rows:
        return result
    ordinary, first_only = padding.row_kinds
    out = torch.where(ordinary, result.out, 0.0)
    lse = None if result.lse is None else torch.where(ordinary[..., 0], result.lse, -torch.inf)
    if first_only is not None:
        first = _on_first_key(request)
        out = torch.where(first_only, first.out, out)
        if lse is not None and first.lse is not None:
            lse = torch.where(first_only[..., 0], first.lse, lse)
    return Result(out, lse)
