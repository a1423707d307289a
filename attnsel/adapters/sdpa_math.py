"""SDPA's math kernel, which builds the score matrix: whole, or a few queries at a time."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F

from attnsel.adapters.transforms.split import in_query_chunks
from attnsel.compat import ops, state
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call, Passes, Result, Run
from attnsel.core.limits import Limits
from attnsel.core.spec import CallSpec
from attnsel.masks import convert


def _widened(call: Call) -> list[torch.Tensor]:
    """q, k and v in float32 or wider, with a head of K and V for each of the query's."""
    dtype, heads = torch.promote_types(call.query.dtype, torch.float32), call.query.shape[1]
    return [x.to(dtype).repeat_interleave(heads // x.shape[1], 1) for x in call.tensors]


def _masked(logits: torch.Tensor, call: Call, causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """And a bool of the rows that see no key. They see all, or their gradient would be NaN."""
    mask = call.mask
    if causal:
        rows = torch.arange(logits.shape[2], device=logits.device)
        mask = convert.with_causal(mask, rows, call.key)
    if mask is None:
        return logits, logits.new_zeros(1, 1, dtype=torch.bool)
    mask, empty = convert.open_empty_rows(mask)
    return logits + convert.additive(mask, logits.dtype), empty


def _bind_lse(spec: CallSpec) -> Run:
    def run(call: Call) -> Result:
        query, key, _ = _widened(call)
        logits, empty = _masked(query @ key.mT * spec.softmax_scale, call, spec.causal)
        lse = torch.where(empty[..., 0], -torch.inf, logits.logsumexp(3))
        return Result(logits.new_empty(*lse.shape, 0), lse.float())

    return run


def log_sum_exp(call: Call, spec: CallSpec) -> torch.Tensor:
    """Of a 4-D call, in ordinary torch ops."""
    with state.without_autocast():
        lse = in_query_chunks(_bind_lse, spec)(call).lse
    assert lse is not None
    return lse


def with_lse(out: torch.Tensor, call: Call, spec: CallSpec) -> Result:
    """The result of a kernel that gives only the output."""
    if not spec.return_lse:
        return Result(out)
    with torch.no_grad():
        return Result(out, log_sum_exp(call, spec))


def bind(spec: CallSpec) -> Run:
    op = ops.kernel("math")

    def forward(call: Call) -> Result:
        bias = call.mask
        if bias is not None:  # the op would add a bool mask as zeros and ones
            bias = convert.additive(bias, torch.promote_types(call.query.dtype, torch.float32))
        out, _ = op(
            *call.tensors,
            bias,
            spec.dropout,
            spec.causal,
            scale=spec.scale,
            enable_gqa=spec.grouped,
        )
        return with_lse(out, call, spec)

    return forward


def _bind_for_huge_logits(spec: CallSpec) -> Run:
    """No operand is rounded before Q.K, so this is right under TF32 too."""

    def forward(call: Call) -> Result:
        query, key, value = _widened(call)
        # dq comes from centred keys: what they share adds nothing to it but rounding error.
        centred = key.detach() - key.detach().mean(2, keepdim=True)
        logits = query.detach() @ key.mT + (query - query.detach()) @ centred.mT
        logits, empty = _masked(logits * spec.softmax_scale, call, spec.causal)
        out = torch.where(empty, 0.0, F.dropout(logits.softmax(3), spec.dropout) @ value)
        return with_lse(out.to(call.query.dtype), call, spec)

    return forward


def kernel() -> Kernel:
    ops.kernel("math")  # so that a missing op is a rejection
    return Kernel(
        lambda spec: Passes(bind(spec)),
        "torch",
        aligned=False,
        zeroes_empty_rows=True,
        wide_bias=True,
        layout="contiguous",
        calls_sdpa=False,
        in_graph=True,
        second_derivatives="yes",
    )


def in_chunks(whole: Kernel) -> Kernel:
    """`whole`, in memory that is linear in the length."""
    chunked = functools.partial(in_query_chunks, lambda spec: whole.bind(spec).forward)
    detail = ", ".join(filter(None, [whole.detail, "in chunks"]))
    return replace(
        whole,
        bind=lambda spec: Passes(chunked(spec)),
        detail=detail,
        layout="unknown",
        in_graph=False,
    )


def for_huge_logits() -> Kernel:
    """A fused backward rebuilds the weights from a float32 log-sum-exp. This one keeps them."""
    whole = replace(kernel(), bind=lambda spec: Passes(_bind_for_huge_logits(spec)))
    return in_chunks(replace(whole, detail="float32, for huge logits"))


BACKEND = Backend(
    "math",
    "PyTorch math",
    lambda platform, spec: Limits(),
    lambda platform, spec: kernel(),
    returns_lse=True,
    composite=True,
    competes="never",
)
