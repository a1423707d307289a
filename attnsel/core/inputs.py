"""SDPA's arguments, checked and brought to one shape."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from attnsel.core.errors import UsageError


class Inputs(NamedTuple):
    """query [B, H, Sq, D], key [B, Hkv, Sk, D], value [B, Hkv, Sk, Dv], and a 4-D mask."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float

    @property
    def grouped(self) -> bool:
        return bool(self.query.shape[1] != self.key.shape[1])  # a trace makes sizes tensors

    @property
    def operations(self) -> int:
        """Floating-point operations in the forward, with nothing masked."""
        return 4 * self.query.numel() * self.key.shape[2]

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self[:4])

    def with_tensors(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Inputs:
        return Inputs(query, key, value, *self[3:])

    def to(self, dtype: torch.dtype) -> Inputs:
        return self.with_tensors(self.query.to(dtype), self.key.to(dtype), self.value.to(dtype))

    def sequence_major(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """[B, S, H, D] views, which most packages take."""
        return self.query.transpose(1, 2), self.key.transpose(1, 2), self.value.transpose(1, 2)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Every row starts on a 16-byte boundary."""
    batch, head, row, channel = tensor.stride()
    return channel == 1 and (batch | head | row | int(tensor.storage_offset())) % 8 == 0


class Packed(NamedTuple):
    """[tokens, heads, dim] tensors that hold every sample end to end, for a varlen kernel."""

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
        """As keywords, which every version of flash-attn spells alike."""
        return dict(zip(self._fields[3:7], self[3:7], strict=True))


class Arguments(NamedTuple):
    """As SDPA was called."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def _mismatch(arguments: Arguments, problem: str) -> UsageError:
    names = ("query", "key", "value", "attn_mask")
    shapes = [
        f"{name} {list(tensor.shape)}"
        for name, tensor in zip(names, arguments[:4], strict=True)
        if tensor is not None
    ]
    return UsageError(
        f"{problem} Got {', '.join(shapes)}; the layout is [batch, heads, length, dim]."
    )


def _check_tensors(arguments: Arguments) -> None:
    query, key, value, mask = arguments[:4]
    for name, tensor in zip(Arguments._fields, (query, key, value), strict=False):
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{name} is a {type(tensor).__name__}; pass a tensor.")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UsageError(f"{name} is {tensor.dtype}; pass float16, bfloat16 or float32.")
        if tensor.dim() < 2:
            raise UsageError(f"{name} has shape {list(tensor.shape)}; pass [..., length, dim].")
        if tensor.device != query.device:
            raise UsageError(f"{name} is on {tensor.device} and query on {query.device}; move it.")
    if mask is None:
        return
    if not isinstance(mask, torch.Tensor):
        raise UsageError(f"attn_mask is a {type(mask).__name__}; pass a tensor or None.")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise UsageError(f"attn_mask is {mask.dtype}; pass mask.bool(), or floats to add.")
    if mask.device != query.device:
        raise UsageError(f"attn_mask is on {mask.device} and query on {query.device}; move it.")


def leading_shape(arguments: Arguments) -> torch.Size:
    """The batch and head dims of the result."""
    query, key, value = arguments[:3]
    leading = query.shape[:-2]
    others = [key.shape[:-2], value.shape[:-2]]
    if others[0] == leading and others[1] == leading:
        return leading
    divides = all(shape and leading and leading[-1] % max(shape[-1], 1) == 0 for shape in others)
    if arguments.enable_gqa:
        if not divides:
            raise _mismatch(arguments, "The key and value heads must divide the query heads.")
        others = [torch.Size((*shape[:-1], 1)) for shape in others]
    try:
        return torch.Size(torch.broadcast_shapes(leading, *others))
    except RuntimeError:
        grouped = divides and not arguments.enable_gqa and key.shape[-3] != query.shape[-3]
        advice = " For grouped heads, pass enable_gqa=True." if grouped else ""
        raise _mismatch(arguments, f"The batch or head sizes differ.{advice}") from None


def _check_sizes(arguments: Arguments, leading: torch.Size) -> None:
    query, key, value, mask = arguments[:4]
    if query.shape[-1] != key.shape[-1]:
        raise _mismatch(arguments, "query and key must have the same head dim.")
    if key.shape[-2] != value.shape[-2]:
        raise _mismatch(arguments, "key and value must have the same length.")
    if not 0 <= arguments.dropout_p <= 1:
        raise UsageError(f"dropout_p is {arguments.dropout_p}; pass a value from 0 to 1.")
    if mask is not None:
        scores = (*leading, query.shape[-2], key.shape[-2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > len(scores) or any(size not in (1, full) for size, full in sizes):
            advice = " For key padding, pass mask[:, None, None, :]." if mask.dim() == 2 else ""
            raise _mismatch(arguments, f"attn_mask must broadcast to {list(scores)}.{advice}")


def _four_dims(tensor: torch.Tensor, batch: torch.Size, heads: int) -> torch.Tensor:
    if tensor.shape[:-2] == (*batch, heads) and len(batch) == 1:
        return tensor
    rows, columns = tensor.shape[-2:]
    return tensor.expand(*batch, heads, rows, columns).reshape(batch.numel(), heads, rows, columns)


def normalise(arguments: Arguments) -> tuple[Inputs, tuple[int, ...]]:
    """Check the arguments, and give them as `Inputs` with the shape of SDPA's result."""
    _check_tensors(arguments)
    leading = leading_shape(arguments)
    _check_sizes(arguments, leading)
    query, key, value, mask = arguments[:4]
    shape = (*leading, query.shape[-2], value.shape[-1])
    if mask is not None and mask.dim() < len(shape):
        mask = mask[(None,) * (len(shape) - mask.dim())]
    if len(leading) < 2 and not (leading and arguments.enable_gqa):  # there is no head dim
        query, key, value = query.unsqueeze(-3), key.unsqueeze(-3), value.unsqueeze(-3)
        mask = None if mask is None else mask.unsqueeze(-3)
        leading = torch.Size((*leading, 1))

    batch, heads = leading[:-1], leading[-1]
    key_heads, value_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in (key, value))
    kv_heads = math.lcm(key_heads, value_heads)
    query = _four_dims(query, batch, heads)
    key, value = _four_dims(key, batch, key_heads), _four_dims(value, batch, value_heads)
    if key_heads != value_heads:
        key = key.repeat_interleave(kv_heads // key_heads, 1)
        value = value.repeat_interleave(kv_heads // value_heads, 1)
    if mask is not None and mask.dim() != 4:
        mask = _four_dims(mask, batch, mask.shape[-3])
    scale = max(query.shape[-1], 1) ** -0.5 if arguments.scale is None else arguments.scale
    inputs = Inputs(query, key, value, mask, arguments.dropout_p, arguments.is_causal, float(scale))
    return inputs, shape
