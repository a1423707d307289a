"""flash-attn's rotary embeddings in plain torch, which models import beside its attention."""

from __future__ import annotations

import torch


def apply_rotary(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor,
    seqlen_offsets: int | torch.Tensor = 0, cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False,
    conjugate: bool = False,
) -> torch.Tensor:  # fmt: skip
    """On [B, S, H, D], or [tokens, H, D] with `cu_seqlens`. cos and sin are [positions, R / 2]."""
    offsets = torch.as_tensor(seqlen_offsets, device=x.device).reshape(-1)
    places = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        places = places + offsets[:, None]
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), places, right=True)
        places = places - cu_seqlens[sequence] + offsets.expand(len(cu_seqlens) - 1)[sequence]
    cos, sin = (each[places].unsqueeze(-2).float() for each in (cos, -sin if conjugate else sin))
    half = cos.shape[-1]
    pair = -1 if interleaved else -2
    pairs = x[..., : 2 * half].float().unflatten(-1, (half, 2) if interleaved else (2, half))
    first, second = pairs.unbind(pair)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair)
    out = torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
    return x.copy_(out) if inplace else out


def apply_rotary_emb(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False,
    inplace: bool = False, seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None, max_seqlen: int | None = None,
) -> torch.Tensor:  # fmt: skip
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


def rotate_half(x: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    pair = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair)
    return torch.stack([-second, first], pair).flatten(-2)
