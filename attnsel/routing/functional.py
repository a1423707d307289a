"""attnsel.attention and attnsel.varlen_attention: one call, with no model."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
import torch.nn.functional as F

from attnsel.core.budget import valid_max_error
from attnsel.core.errors import UsageError
from attnsel.masks.segments import Segments, require_well_formed
from attnsel.planning.policy import BackendChoice
from attnsel.routing import entry
from attnsel.routing.mode import is_inside_layer


@overload
def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    attn_mask: torch.Tensor | None = ..., dropout_p: float = ..., is_causal: bool = ...,
    *, scale: float | None = ..., enable_gqa: bool = ..., backend: BackendChoice = ...,
    return_lse: Literal[False] = ..., max_error: float | None = ...,
) -> torch.Tensor: ...  # fmt: skip


@overload
def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    attn_mask: torch.Tensor | None = ..., dropout_p: float = ..., is_causal: bool = ...,
    *, scale: float | None = ..., enable_gqa: bool = ..., backend: BackendChoice = ...,
    return_lse: Literal[True], max_error: float | None = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...  # fmt: skip


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: BackendChoice = "auto",
    return_lse: bool = False,
    max_error: float | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """torch's scaled_dot_product_attention, on `backend`. ATTNSEL_BACKEND replaces `backend`.

    Inside a layer that `set_backend` has reached, "auto" stands for that layer's backend.
    With `return_lse`, each row's log-sum-exp comes too: float32 [B, H, Sq], with a gradient.
    `max_error` is the relative error allowed in each head, if the backend is lossy.
    """
    if backend == "auto" and not return_lse and max_error is None and is_inside_layer():
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return F.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    found = entry.call(
        _given(backend), query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal,
        scale=scale, enable_gqa=enable_gqa, return_lse=bool(return_lse),
        max_error=valid_max_error(max_error),
    )  # fmt: skip
    return found if return_lse else found[0]


def _given(backend: BackendChoice | None) -> BackendChoice:
    if backend is None:
        raise UsageError("A backend is a name such as 'auto' or a list of names, not None.")
    return backend


def _longest(name: str, length: Any) -> int:
    if isinstance(length, torch.Tensor) and length.numel() == 1:
        length = length.item()
    if isinstance(length, int):
        return length
    if not hasattr(length, "__index__"):
        raise UsageError(f"{name} is {length!r}; pass the longest length, as an integer.")
    return int(length)


def call_varlen(
    backend: BackendChoice | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    **options: Any,
) -> entry.Output:
    """On [tokens, heads, dim] tensors. The log-sum-exp is [heads, tokens]."""
    entry.require_tensors(query=query, key=key, value=value)
    if not query.dim() == key.dim() == value.dim() == 3:
        shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
        raise UsageError(f"Varlen attention takes [tokens, heads, dim]. Got {shapes}.")
    require_well_formed(segments)
    segments = Segments(
        segments.cu_seqlens_q,
        segments.cu_seqlens_k,
        _longest("max_seqlen_q", segments.max_seqlen_q),
        _longest("max_seqlen_k", segments.max_seqlen_k),
        segments.may_end_early,
    )
    query, key, value = [x[None].transpose(1, 2) for x in (query, key, value)]
    out, lse = entry.call(backend, query, key, value, enable_gqa=True, segments=segments, **options)
    return out.squeeze(0).transpose(0, 1).contiguous(), None if lse is None else lse.squeeze(0)


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    backend: BackendChoice = "auto",
    max_error: float | None = None,
) -> torch.Tensor:
    """`attention` within each of the sequences that lie end to end in [tokens, heads, dim].

    `cu_seqlens_q` and `cu_seqlens_k` hold 0 and then where each sequence ends. The heads of key
    and value may be grouped. As in SDPA, `is_causal` is aligned with each sequence's start.
    """
    segments = Segments(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    options["max_error"] = valid_max_error(max_error)
    return call_varlen(_given(backend), query, key, value, segments, **options)[0]
