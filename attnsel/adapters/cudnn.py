"""SDPA's cuDNN kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attnsel.adapters.transforms.layout import packed_copy
from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.limits import Limits, Reason
from attnsel.core.platform import Platform, capability
from attnsel.core.request import Mask, Request, Result
from attnsel.core.spec import HALF, CallSpec
from attnsel.masks import convert

_HIDDEN = -65504.0  # what torch gives cuDNN, some versions of which turn -inf into NaN


def _bias(mask: Mask, request: Request) -> torch.Tensor:
    batch, _, queries, _ = request.query.shape
    # Rows that may be empty come here only on a cuDNN that gives zeros for a row of -inf.
    bias = convert.additive(
        mask.tensor, request.query.dtype, -torch.inf if mask.empty_rows else _HIDDEN
    )
    bias = bias.expand(-1, -1, -1, request.key.shape[2])
    if not bias.is_contiguous() or bias.storage_offset() % 8:  # cuDNN crashes on other rows
        bias = packed_copy(bias)
    return bias.expand(batch, -1, queries, -1)


def load(platform: Platform, spec: CallSpec) -> Kernel:
    op, keeps_lse = ops.kernel("cudnn"), spec.training or spec.return_lse

    def run(request: Request) -> Result:
        bias = None if request.mask is None else _bias(request.mask, request)
        found = op(
            request.query, request.key, request.value, bias, keeps_lse,
            request.dropout_p, request.is_causal, scale=request.scale,
        )  # fmt: skip
        return Result(found[0], found[1].flatten(2) if request.return_lse else None)

    if spec.head_dim > 128:  # this also depends on the cuDNN frontend that torch was built with
        dtype = getattr(torch, spec.cast_dtypes[0])
        x = torch.zeros(1, 1, 8, -(-spec.head_dim // 8) * 8, dtype=dtype, device=spec.device)
        run(Request(x, x, x))
    return Kernel(
        run,
        "torch",
        multiples_of_8(256),
        tags=("cudnn",),
        uneven_causal=not spec.training,  # so that no query sees the end of a half-empty tile
        zeroes_empty_rows=True,
        plans_lengths=True,
        layout="query",
        calls_sdpa=False,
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
