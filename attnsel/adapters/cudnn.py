"""SDPA's cuDNN kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attnsel.adapters.transforms.cudnn_workarounds import in_one_layout
from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import Bind, Call, Gradients, Passes, Result, Run
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability
from attnsel.core.spec import HALF, CallSpec, dense_strides, dim_order
from attnsel.core.tensors import aligned, packed_copy, with_strides
from attnsel.masks import convert

_HIDDEN = -65504.0  # what torch gives cuDNN, some versions of which turn -inf into NaN


def _as_bias(bind: Bind, spec: CallSpec) -> Run:
    # Rows that may be empty come here only on a cuDNN that gives zeros for a row of -inf.
    run, hidden = bind(spec), -torch.inf if spec.has_empty_rows else _HIDDEN

    def transformed(call: Call) -> Result:
        assert call.mask is not None
        bias = convert.additive(call.mask, call.query.dtype, hidden)
        bias = bias.expand(-1, -1, -1, call.key.shape[2])
        if not bias.is_contiguous() or bias.storage_offset() % 8:  # cuDNN crashes on other rows
            bias = packed_copy(bias)
        return run(call.with_mask(bias, call.kept))

    return transformed


def _bias(call: Call) -> torch.Tensor | None:
    if call.mask is None:
        return None
    return call.mask.expand(call.query.shape[0], -1, call.query.shape[2], -1)


def _bind(spec: CallSpec) -> Passes:
    op, backward_op = ops.kernel("cudnn", spec.in_graph), ops.backward_of("cudnn")
    dropout, causal, scale, gives_lse = spec.dropout, spec.causal, spec.scale, spec.gives_lse
    computes_lse = spec.training or spec.return_lse

    def forward(call: Call) -> Result:
        bias = None if call.mask is None else _bias(call)
        out, lse, _, _, _, _, seed, offset, _ = op(
            call.query, call.key, call.value, bias, computes_lse, dropout, causal, scale=scale
        )
        return Result(out, lse.flatten(2) if gives_lse else None, (lse, seed, offset))

    def backward(call: Call, result: Result, gradient: torch.Tensor) -> Gradients:
        out, state = result.out, result.state
        if not state:  # cuDNN's plan expects the layouts that its own forward gives
            out = with_strides(out, dense_strides(out.shape, dim_order(call.query.stride())))
            state = (result.packed_lse()[..., None], *ops.no_seed(out.device))
        sizes = (None, None, call.query.shape[2], call.key.shape[2])
        tensors = (in_one_layout(gradient), *call.tensors, aligned(out), *state, _bias(call))
        return backward_op(*tensors, *sizes, dropout, causal, scale=scale)  # type: ignore[no-any-return]

    return Passes(forward, backward)


def load(platform: Platform, spec: CallSpec) -> Kernel:
    forward = _bind(spec._replace(dropout=0.0, causal=False)).forward
    if spec.head_dim > 128:  # this also depends on the cuDNN frontend that torch was built with
        dtype = getattr(torch, spec.cast_dtypes[0])
        x = torch.zeros(1, 1, 8, -(-spec.head_dim // 8) * 8, dtype=dtype, device=spec.device)
        forward(Call(x, x, x))
    return Kernel(
        _bind,
        "torch",
        multiples_of_8(256),
        tags=("cudnn",),
        mask_format=_as_bias,
        uneven_causal=not spec.training,  # so that no query sees the end of a half-empty tile
        zeroes_empty_rows=True,
        plans_lengths=True,
        layout="query",
        calls_sdpa=False,
        in_graph=True,
        second_derivatives="raises",
    )


def _limits(platform: Platform, spec: CallSpec) -> Limits:
    wide = capability(platform)[0] in (9, 10) and (platform.cudnn or (0, 0)) > (9, 22)
    return Limits(
        devices=("cuda",),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=256 if wide and not spec.training else 128,
        mask_gradient=False,
    )


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    if platform.accelerator == "cuda" and (platform.cudnn or (0, 0)) < (9, 0):
        found = "no cuDNN" if platform.cudnn is None else "cuDNN {}.{}".format(*platform.cudnn)
        yield "package", f"torch has {found}; cudnn needs cuDNN 9.", "Upgrade torch."
    if spec.deterministic and spec.training:
        reason = "deterministic algorithms are on; cuDNN's backward is not deterministic."
        yield "training", reason, "Use efficient, or turn deterministic algorithms off."


BACKEND = Backend(
    "cudnn",
    "cuDNN",
    _limits,
    load,
    other_reasons=_other_reasons,
    returns_lse=True,
    switch="cudnn",
)
