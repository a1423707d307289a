"""`flash_attn`'s functions, with the signatures and the meaning of version 2.8."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attnsel.core.call import Window
from attnsel.core.errors import UsageError
from attnsel.integrations.provided import calls
from attnsel.masks.segments import Segments
from attnsel.routing.entry import require_tensors

VERSION = "2.8.3"
_NAME = "flash_attn"
_WITHOUT_US = "Run this model on the real flash-attn, without providing it."


def _window(causal: bool, window_size: Sequence[int]) -> Window | None:
    if not isinstance(window_size, (list, tuple)) or len(window_size) != 2:
        raise UsageError(f"window_size is {window_size!r}; pass (left, right), with -1 for all.")
    left, right = int(window_size[0]), 0 if causal else int(window_size[1])
    return None if left < 0 and right < 0 else (left, right)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    segments: Segments | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    require_tensors(q=q, k=k, v=v)
    if softcap:
        calls.refuse(_NAME, f"softcap={softcap}", _WITHOUT_US)
    if alibi_slopes is not None:
        calls.refuse(_NAME, "alibi_slopes", "Pass the bias to attnsel.attention as attn_mask.")
    if return_attn_probs and dropout_p:
        calls.refuse(_NAME, "return_attn_probs with dropout", "Set dropout_p to 0.")
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    may_vary = is_training and not q.is_cpu and not torch.are_deterministic_algorithms_enabled()
    if deterministic and may_vary:
        fix = "Call torch.use_deterministic_algorithms(True) too, which the backends follow."
        calls.refuse(_NAME, "deterministic=True by itself", fix)
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "scale": softmax_scale,
        "window": _window(causal, window_size),
        "return_lse": bool(return_attn_probs),
    }
    if segments is None:
        out, lse = calls.dense(q, k, v, heads_first=False, **options)
    else:
        out, lse = calls.varlen(q, k, v, segments, **options)
    if not return_attn_probs:
        return out
    # flash-attn gives +inf for a row that sees no key, and without dropout no probabilities.
    return out, torch.where(lse == -math.inf, math.inf, lse).contiguous(), out.new_empty(0)


def _unpacked(name: str, packed: torch.Tensor, dims: int) -> tuple[torch.Tensor, ...]:
    require_tensors(**{name: packed})
    if packed.dim() != dims or packed.shape[-3] != len(name):
        layout = f"[{'batch, length' if dims == 5 else 'tokens'}, {len(name)}, heads, dim]"
        raise UsageError(f"{name} has shape {list(packed.shape)}; pass {layout}.")
    return packed.unbind(-3)


def flash_attn_func(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    return _attend(
        q, k, v, None, dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: torch.Tensor | None = None,
) -> Any:  # fmt: skip
    if block_table is not None:
        calls.refuse(_NAME, "block_table", _WITHOUT_US)
    segments = Segments(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, may_end_early=True)
    return _attend(
        q, k, v, segments, dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = _unpacked("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: torch.Tensor, kv: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = _unpacked("kv", kv, 5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = _unpacked("qkv", qkv, 4)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor, kv: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    k, v = _unpacked("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _flash_attn_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: torch.Tensor | None, return_softmax: bool,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    """The output, the log-sum-exp, and two results that only dropout fills."""
    if dropout_p or return_softmax:
        calls.refuse(_NAME, "dropout_p or return_softmax here", "Call flash_attn_func.")
    window_size = (window_size_left, window_size_right)
    found = _attend(
        q, k, v, None, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, True
    )
    return *found, q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None, return_softmax: bool = False,
    block_table: torch.Tensor | None = None, leftpad_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None, zero_tensors: bool = False,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    if dropout_p or return_softmax or leftpad_k is not None or seqused_k is not None:
        what = "dropout_p, return_softmax, leftpad_k or seqused_k here"
        calls.refuse(_NAME, what, "Call flash_attn_varlen_func.")
    found = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, softmax_scale, causal,
        (window_size_left, window_size_right), softcap, alibi_slopes, False, True, block_table,
    )  # fmt: skip
    return *found, q.new_zeros(2, dtype=torch.int64)


def flash_attn_with_kvcache(*_: object, **__: object) -> NoReturn:
    calls.refuse(_NAME, "flash_attn_with_kvcache", "Install flash-attn, or call flash_attn_func.")


def _flash_attn_backward(*_: object, **__: object) -> NoReturn:
    calls.refuse(_NAME, "_flash_attn_backward", "Install flash-attn, or call flash_attn_func.")
