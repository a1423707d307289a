"""SDPA's math kernel, which builds the score matrix: whole, or a few queries at a time."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel
from attnsel.core.limits import Limits
from attnsel.core.request import Request, Result
from attnsel.masks import convert
from attnsel.transforms.split import in_query_chunks


def _lse(request: Request, bias: torch.Tensor | None) -> torch.Tensor:
    key = request.key.repeat_interleave(request.query.shape[1] // request.key.shape[1], 1)
    logits = request.query.float() @ key.float().mT * request.softmax_scale
    if request.is_causal:
        bias = convert.with_causal(logits.new_zeros(()), range(logits.shape[2]), key)
    return (logits if bias is None else logits + bias).logsumexp(3).float().detach()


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
        return Result(out, _lse(request, bias) if request.return_lse else None)

    return Kernel(
        run,
        "torch",
        aligned=False,
        zeroes_empty_rows=True,
        wide_bias=True,
        returns_lse=True,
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
    composite=True,
    competes="never",
)
