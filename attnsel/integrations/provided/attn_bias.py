"""The masks of `xformers.ops.fmha.attn_bias` that models use, for when xformers does not load."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from attnsel.core.errors import UsageError

_Bias = TypeVar("_Bias", bound="AttentionBias")


@dataclass
class SeqLenInfo:
    """The host's lists, under the names that xformers gives them."""

    seqstart_py: list[int]
    seqlen_py: list[int]

    @property
    def seqstart(self) -> torch.Tensor:
        return torch.tensor(self.seqstart_py, dtype=torch.int32)

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlen_py)

    def spans(self) -> list[slice]:
        pairs = zip(self.seqstart_py, self.seqlen_py, strict=False)
        return [slice(start, start + length) for start, length in pairs]

    @classmethod
    def of(cls, lengths: Iterable[int], padding: int | None = None) -> SeqLenInfo:
        lengths = [int(each) for each in lengths]
        steps = lengths if padding is None else [padding] * len(lengths)
        return cls([0, *itertools.accumulate(steps)], lengths)


class AttentionBias:
    def to(self: _Bias, device: object) -> _Bias:
        """It holds no tensor."""
        return self

    def _blocks(self, rows: int, keys: int) -> Iterable[tuple[slice, slice]]:
        if hasattr(self, "q_seqinfo") and hasattr(self, "k_seqinfo"):
            return zip(self.q_seqinfo.spans(), self.k_seqinfo.spans(), strict=True)
        return [(slice(0, rows), slice(0, keys))]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> torch.Tensor:
        """As floats to add."""
        kind, seen = type(self).__name__, torch.zeros(*shape[-2:], dtype=torch.bool, device=device)
        for rows, keys in self._blocks(*shape[-2:]):
            block = seen[rows, keys].fill_(True)
            if "BottomRight" in kind or "WithOffset" in kind:
                block.tril_(block.shape[1] - block.shape[0])
            elif "Causal" in kind or "Triangular" in kind:
                block.tril_()
        return seen.to(dtype).log().expand(*shape)


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: object = None) -> None:
        pass

    def add_bias(self, bias: torch.Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: torch.Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))

    def materialize(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().materialize(*args, **kwargs) + self._bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    pass


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> BlockDiagonalMask:
        kv_seqlen = q_seqlen if kv_seqlen is None else kv_seqlen
        return cls(SeqLenInfo.of(q_seqlen), SeqLenInfo.of(kv_seqlen))

    @classmethod
    def from_tensor_list(
        cls, tensors: Sequence[torch.Tensor]
    ) -> tuple[BlockDiagonalMask, torch.Tensor]:
        """From [B, S, ...] tensors, their mask and one [1, tokens, ...] tensor."""
        lengths = SeqLenInfo.of(x.shape[1] for x in tensors for _ in range(len(x)))
        tokens = torch.cat([x.flatten(0, 1) for x in tensors])
        return cls(lengths, lengths, [len(x) for x in tensors]), tokens[None]

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The reverse of `from_tensor_list`."""
        starts = self.q_seqinfo.seqstart_py
        if tensor.shape[:2] != (1, starts[-1]):
            raise UsageError(f"This mask splits [1, {starts[-1]}, ...], not {list(tensor.shape)}.")
        bounds = [0, *itertools.accumulate(self._batch_sizes or [1] * (len(starts) - 1))]
        return [
            tensor[0, starts[first] : starts[end]].unflatten(0, (end - first, -1))
            for first, end in itertools.pairwise(bounds)
        ]

    def make_causal(self) -> BlockDiagonalMask:
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        parts = (self.q_seqinfo, self.k_seqinfo, self._batch_sizes)
        return BlockDiagonalCausalFromBottomRightMask(*parts)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    pass


@dataclass
class BlockDiagonalPaddedKeysMask(AttentionBias):
    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: object = None,  # xformers does not use it either
        *,
        device: Any = None,
    ) -> BlockDiagonalPaddedKeysMask:
        return cls(SeqLenInfo.of(q_seqlen), SeqLenInfo.of(kv_seqlen, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    pass
