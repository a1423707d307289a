"""`sageattention`'s functions, with the signatures and the meaning of version 2.2."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.core.errors import UsageError
from attnsel.integrations.provided import calls
from attnsel.masks.segments import Segments

VERSION = "2.2.0"
# These say how Sage rounds, which is now up to the backend.
_ROUNDING = ("qk_quant_gran", "pv_accum_dtype", "quantization_backend", "smooth_k", "smooth_v")


def _require_known(options: dict[str, Any]) -> None:
    """The real functions ignore any keyword."""
    for name, value in options.items():
        if name not in _ROUNDING and value is not None:
            calls.refuse("sageattention", name, "Leave it out.")


def sageattn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
    **options: Any,
) -> Any:
    """Programs put it in SDPA's place, so it takes SDPA's keywords too."""
    _require_known(options)
    if tensor_layout not in ("HND", "NHD"):
        raise UsageError(f"tensor_layout is {tensor_layout!r}; pass 'HND' or 'NHD'.")
    if sm_scale is not None and scale is not None and sm_scale != scale:
        raise UsageError(f"sm_scale is {sm_scale} and scale is {scale}; pass one of them.")
    out, lse = calls.dense(
        q,
        k,
        v,
        heads_first=tensor_layout == "HND",
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale if sm_scale is None else sm_scale,
        return_lse=bool(return_lse),
    )
    return (out, lse) if return_lse else out


def sageattn_varlen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, max_seqlen_q: int, max_seqlen_k: int,
    is_causal: bool = False, sm_scale: float | None = None, smooth_k: bool = True,
    *, dropout_p: float = 0.0, **options: Any,
) -> torch.Tensor:  # fmt: skip
    _require_known(options)
    segments = Segments(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, may_end_early=True)
    meaning = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": sm_scale}
    return calls.varlen(q, k, v, segments, **meaning)[0]


def sageattn_qk_int8_pv_fp16_triton(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    tensor_layout: str = "HND", quantization_backend: str = "triton", is_causal: bool = False,
    attn_mask: torch.Tensor | None = None, sm_scale: float | None = None, smooth_k: bool = True,
    return_lse: bool = False, **options: Any,
) -> Any:  # fmt: skip
    options["attn_mask"] = attn_mask
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_qk_int8_pv_fp16_cuda(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    tensor_layout: str = "HND", is_causal: bool = False, qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None, pv_accum_dtype: str = "fp32", smooth_k: bool = True,
    smooth_v: bool = False, return_lse: bool = False, **options: Any,
) -> Any:  # fmt: skip
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    tensor_layout: str = "HND", is_causal: bool = False, qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None, pv_accum_dtype: str = "fp32+fp32", smooth_k: bool = True,
    return_lse: bool = False, **options: Any,
) -> Any:  # fmt: skip
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)
