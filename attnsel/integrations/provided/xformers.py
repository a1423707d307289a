"""`xformers.ops.memory_efficient_attention`, with the signature and the meaning of 0.0.35."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from attnsel.core.errors import UsageError
from attnsel.integrations.provided import calls
from attnsel.masks.segments import Segments
from attnsel.routing.entry import require_tensors

VERSION = "0.0.35"
_NAME = "xformers"
_TOP_LEFT: dict[str, Any] = {"is_causal": True}
_BOTTOM_RIGHT: dict[str, Any] = {"window": (-1, 0)}
# By the name of the class, which may be xformers' own or ours.
MASKS = {
    "LowerTriangularMask": _TOP_LEFT,
    "LowerTriangularFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalMask": {},
    "BlockDiagonalCausalMask": _TOP_LEFT,
    "BlockDiagonalCausalFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalPaddedKeysMask": {},
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": _BOTTOM_RIGHT,
}
OPS = [f"MemoryEfficientAttention{each}Op" for each in ("", "Cutlass", "FlashAttention")]
"""Names for `op`, which here leave the choice to attnsel."""


def _segments(starts_q: list[int], starts_k: list[int]) -> Segments:
    def longest(starts: list[int]) -> int:
        return max([0, *(end - start for start, end in itertools.pairwise(starts))])

    cu_q, cu_k = (torch.tensor(each, device="cpu") for each in (starts_q, starts_k))
    return Segments(cu_q, cu_k, longest(starts_q), longest(starts_k))


def _within_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> torch.Tensor:
    kind, starts = type(mask).__name__, mask.k_seqinfo.seqstart_py
    if not len(query) == len(key) == len(value) == 1:
        raise UsageError(f"With a {kind} the batch is 1; join the samples along the length.")
    query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    if "PaddedKeys" in kind:
        lengths = mask.k_seqinfo.seqlen_py
        if not len(key) == len(value) == starts[-1] or max(lengths) > starts[1]:
            raise UsageError(
                f"This {kind} has room for {starts[1]} keys in each of {len(lengths)} sequences. "
                f"Got {len(key)} keys, {len(value)} values and the lengths {lengths}."
            )
        spans = list(zip(starts[:-1], lengths, strict=True))
        key, value = [torch.cat([x.narrow(0, *span) for span in spans]) for x in (key, value)]
        starts = [0, *itertools.accumulate(lengths)]
    segments = _segments(mask.q_seqinfo.seqstart_py, starts)
    return calls.varlen(query, key, value, segments, **options)[0][None]


def _with_heads(tensor: torch.Tensor, heads_dim: int) -> torch.Tensor:
    """4-D, from a tensor that has no dim for heads, or has one for groups before it."""
    if tensor.dim() == 3:
        return tensor.unsqueeze(heads_dim)
    return tensor.flatten(heads_dim, heads_dim + 1) if tensor.dim() == 5 else tensor


def _in_groups(tensor: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    groups, heads = query.shape[2:4]
    if tensor.shape[2] not in (1, groups) or tensor.shape[3] not in (1, heads):
        raise UsageError(
            f"A key or value of {list(tensor.shape)} does not fit a query of {list(query.shape)}; "
            "pass as many groups and heads, or 1."
        )
    return tensor.expand(-1, -1, groups, -1, -1)


def _bias(bias: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    if not bias.is_floating_point() or bias.dim() != query.dim():
        raise UsageError(
            f"attn_bias is {bias.dtype} {list(bias.shape)}; for a query of {list(query.shape)}, "
            f"pass floats to add, with {query.dim()} dims that end in [queries, keys]."
        )
    return _with_heads(bias.expand(-1, *query.shape[2:4], -1, -1) if bias.dim() == 5 else bias, 1)


def memory_efficient_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """On [B, S, D], [B, S, H, D] or [B, S, groups, H, D]."""
    require_tensors(query=query, key=key, value=value)
    if op is not None and op != (None, None):
        calls.refuse(_NAME, "op", "Pass op=None, and choose the kernel with attnsel's backend.")
    if not query.dim() == key.dim() == value.dim() or query.dim() not in (3, 4, 5):
        shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
        raise UsageError(f"Pass [batch, length, heads, dim], or 3 or 5 dims for all. Got {shapes}.")
    options: dict[str, Any] = {"dropout_p": p, "scale": scale}
    kind = type(attn_bias).__name__
    if kind == "LowerTriangularMaskWithTensorBias":
        options.update(_TOP_LEFT, attn_mask=_bias(attn_bias._bias, query))
    elif kind in MASKS:
        options.update(MASKS[kind])
    elif isinstance(attn_bias, torch.Tensor) and "Mask" not in kind:  # once, masks were tensors
        options["attn_mask"] = _bias(attn_bias, query)
    elif attn_bias is not None:
        calls.refuse(_NAME, f"an attn_bias of type {kind}", "Pass its .materialize(shape).")
    if query.dim() == 5:  # so that each group's heads meet that group's keys
        key, value = [_in_groups(x, query) for x in (key, value)]
    q, k, v = [_with_heads(x, 2) for x in (query, key, value)]
    if kind.startswith("BlockDiagonal"):
        out = _within_blocks(q, k, v, attn_bias, **options)
    else:
        out = calls.dense(q, k, v, heads_first=False, **options)[0]
    return out.view(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> torch.Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*args, **kwargs)
