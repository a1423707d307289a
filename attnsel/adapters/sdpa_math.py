"""SDPA's math kernel, which builds the score matrix: whole, or a few queries at a time."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from attnsel.adapters.transforms.split import in_query_chunks
from attnsel.compat import ops, state
from attnsel.core.backend import Backend, Kernel
from attnsel.core.limits import Limits
from attnsel.core.request import Request, Result
from attnsel.masks import convert


def _with_logits(request: Request) -> Result:
    dtype = torch.promote_types(request.query.dtype, torch.float32)
    key = request.key.repeat_interleave(request.query.shape[1] // request.key.shape[1], 1)
    logits, mask = request.query.to(dtype) @ key.to(dtype).mT, request.attn_mask
    logits = logits * request.softmax_scale
    if request.is_causal:
        mask = convert.with_causal(mask, range(logits.shape[2]), key)
    if mask is None:
        lse = logits.logsumexp(3)
    else:  # a row of -inf would have a gradient of NaN
        mask, empty = convert.open_empty_rows(mask)
        lse = (logits + convert.additive(mask, dtype)).logsumexp(3)
        lse = torch.where(empty[..., 0], -torch.inf, lse)
    return Result(logits.new_empty(*lse.shape, 0), lse.float())


def log_sum_exp(request: Request) -> torch.Tensor:
    """Of a 4-D call, in ordinary torch ops."""
    with state.without_autocast():
        lse = in_query_chunks(_with_logits, request).lse
    assert lse is not None
    return lse


def with_lse(out: torch.Tensor, request: Request) -> Result:
    """The result of a kernel that gives only the output."""
    if not request.return_lse:
        return Result(out)
    with torch.no_grad():
        return Result(out, log_sum_exp(request))


def kernel() -> Kernel:
    op = ops.kernel("math")

    def run(request: Request) -> Result:
        bias = request.attn_mask
        if bias is not None:  # the op would add a bool mask as zeros and ones
            bias = convert.additive(bias, torch.promote_types(request.query.dtype, torch.float32))
        out = op(
            request.query, request.key, request.value, bias, request.dropout_p, request.is_causal,
            scale=request.scale, enable_gqa=request.grouped,
        )[0]  # fmt: skip
        return with_lse(out, request)

    return Kernel(
        run,
        "torch",
        aligned=False,
        zeroes_empty_rows=True,
        wide_bias=True,
        layout="contiguous",
        calls_sdpa=False,
        second_derivatives="yes",
    )


def in_chunks(whole: Kernel) -> Kernel:
    """`whole`, in memory that is linear in the length."""
    run = functools.partial(in_query_chunks, whole.run)
    detail = ", ".join(filter(None, [whole.detail, "in chunks"]))
    return replace(whole, run=run, detail=detail, layout="unknown")


BACKEND = Backend(
    "math",
    "PyTorch math",
    lambda platform, spec: Limits(),
    lambda platform, spec: kernel(),
    returns_lse=True,
    composite=True,
    competes="never",
)
