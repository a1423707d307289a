"""What goes into an attention call, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from attnsel.core.errors import Rejection
from attnsel.core.sparse import Sparse
from attnsel.core.spec import MaskKind


@dataclass(frozen=True, eq=False)
class Choice:
    """A plan as the report shows it. Plans for different lengths share one."""

    backend: str
    source: str
    skipped: tuple[Rejection, ...] = ()
    measured: str = ""
    """The timings behind an automatic choice."""


class Mask:
    """The base of the types in `attnsel.masks`."""

    kind: MaskKind
    tensor: torch.Tensor
    """SDPA's `attn_mask`."""
    empty_rows: bool
    """Some query may see no key."""


class Segments(NamedTuple):
    """Where the sequences of a varlen call start. None attends to another."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


Window = tuple[int, int]
"""The keys seen to the left and right of the bottom-right diagonal, as in flash-attn. -1: all."""


@dataclass(slots=True)
class Request:
    """One call, with SDPA's meaning. A kernel gets it with 4-D tensors and a 4-D mask."""

    query: torch.Tensor  # [B, H, Sq, D]
    key: torch.Tensor  # [B, Hkv, Sk, D]
    value: torch.Tensor  # [B, Hkv, Sk, Dv]
    mask: Mask | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    return_lse: bool = False
    exact: bool = False
    """The model forbids a lossy backend for this call."""
    sparse: Sparse | None = None
    note_sparsity: Callable[..., None] | None = None
    """A sparse kernel gives it the call's density and estimated error."""
    mask_read: bool = False
    reshaped: bool = False
    # A call with one of these becomes ordinary calls before it is planned.
    segments: Segments | None = None
    window: Window | None = None
    ring: str = ""
    """The name of the process group whose other ranks hold the rest of the keys."""
    ring_is_uneven: bool = False

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def attn_mask(self) -> torch.Tensor | None:
        return None if self.mask is None else self.mask.tensor

    @property
    def softmax_scale(self) -> float:
        return max(int(self.query.shape[-1]), 1) ** -0.5 if self.scale is None else self.scale

    @property
    def grouped(self) -> bool:
        return bool(self.query.shape[1] != self.key.shape[1])  # a trace makes sizes tensors

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (*self.tensors, self.attn_mask)
        )

    def with_tensors(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Request:
        return replace(self, query=query, key=key, value=value)

    def to(self, dtype: torch.dtype) -> Request:
        return self.with_tensors(self.query.to(dtype), self.key.to(dtype), self.value.to(dtype))

    def sequence_major(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """[B, S, H, D] views, which most packages take."""
        return self.query.transpose(1, 2), self.key.transpose(1, 2), self.value.transpose(1, 2)


@dataclass(slots=True)
class Result:
    out: torch.Tensor  # [B, H, Sq, Dv]
    lse: torch.Tensor | None = None
    """With `return_lse`: each row's log-sum-exp, float32 [B, H, Sq]. A kernel's has no gradient."""
    choice: Choice | None = None
    """What ran, once dispatch has recorded it."""

    def with_out(self, out: torch.Tensor) -> Result:
        return Result(out, self.lse)

    def reshaped(self, shape: tuple[int, ...]) -> Result:
        if self.out.shape == shape:
            return self
        lse = None if self.lse is None else self.lse.reshape(shape[:-1])
        return Result(self.out.reshape(shape), lse, self.choice)


Run = Callable[[Request], Result]
Transform = Callable[[Run, Request], Result]
"""An exact rewrite of a call. It hands the rewritten call to the `Run` that it is given."""


def joined(parts: Sequence[Result], dim: int) -> Result:
    """The results of a call that was split along the batch, the heads or the queries."""
    if len(parts) == 1:
        return parts[0]
    # Joined as [B, S, H, D], so that merging the heads needs no other copy.
    out = torch.cat([part.out.transpose(1, 2) for part in parts], (0, 2, 1)[dim]).transpose(1, 2)
    lses = [part.lse for part in parts if part.lse is not None]
    return Result(out, torch.cat(lses, dim) if lses else None)


class Varlen(NamedTuple):
    """A call whose samples lie end to end in [tokens, heads, dim] tensors."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    dropout_p: float
    scale: float

    def lengths(self) -> dict[str, object]:
        """The offsets and lengths as keywords, which every version of flash-attn spells alike."""
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        return {name: getattr(self, name) for name in names}
