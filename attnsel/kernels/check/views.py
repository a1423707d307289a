"""How the check's kernels address [B, H, S, D] tensors and masks.

Triton compiles anew for a number in a tuple that is 1, or no multiple of 16. So those numbers
travel times 16, and no length or stride compiles anything.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.numerics import INTERPRETED, STRIDE_UNIT, to_half


def view(x: torch.Tensor, unit: int = STRIDE_UNIT.value) -> tuple[Any, ...]:
    """A dim of size one is broadcast."""
    sizes = zip(x.shape[:3], x.stride(), strict=False)
    return x, *(16 * stride // unit * (size > 1) for size, stride in sizes)


class Problem(NamedTuple):
    """The tensors of one call. A mask has a column for every key, unless it is edges."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    rules: Rules

    @property
    def dims(self) -> dict[str, int]:
        head_dim = self.query.shape[3]
        return {"HEAD_DIM": head_dim, "D": max(32, triton.next_power_of_2(head_dim))}

    @property
    def hides_keys(self) -> bool:
        """The mask is the same for every query, so what it hides need not even be finite."""
        return self.mask is not None and self.mask.dtype == torch.bool and self.mask.shape[2] == 1

    @property
    def arguments(self) -> dict[str, Any]:
        """What every kernel that attends takes."""
        sizes = (self.query.shape[1], self.key.shape[1], self.query.shape[2], self.key.shape[2])
        mask = None if self.mask is None else view(self.mask, unit=1)
        return {
            "Q": view(self.query),
            "K": view(self.key),
            "V": view(self.value),
            "Keep": mask if self.hides_keys else None,
            "Mask": None if self.hides_keys else mask,
            "sizes": tuple(16 * each for each in sizes),
            "scale": self.rules.scale,
            "CAUSAL": self.rules.causal,
            **self.dims,
        }


@triton.jit
def unpacked(sizes: tl.tuple) -> tl.tuple:
    """The heads, K/V heads, queries and keys."""
    return sizes[0] // 16, sizes[1] // 16, sizes[2] // 16, sizes[3] // 16


@triton.jit
def head_of(
    X: tl.tuple, batch: tl.tensor, head: tl.tensor, UNIT: tl.constexpr = STRIDE_UNIT
) -> tl.tuple:
    """Where one head starts, and the stride of its rows."""
    start = batch.to(tl.int64) * (X[1] // 16) + head.to(tl.int64) * (X[2] // 16)
    return X[0] + start * UNIT, tl.cast(X[3] // 16, tl.int64) * UNIT


@triton.jit
def load_rows(
    Head: tl.tuple, rows: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """As the operand of a product."""
    channels = tl.arange(0, D)[None, :]
    Rows = Head[0] + (rows * Head[1])[:, None] + channels
    found = tl.load(Rows, present[:, None] & (channels < HEAD_DIM), other=0.0)
    return found.to(tl.float32) if INTERPRETED else found


@triton.jit
def store_rows(
    Head: tl.tuple, rows: tl.tensor, present: tl.tensor, x: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    Rows = Head[0] + (rows * Head[1])[:, None] + channels
    tl.store(Rows, to_half(x, Rows.dtype.element_ty), present[:, None] & (channels < HEAD_DIM))


@triton.jit
def squared_norms(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)


@triton.jit
def kept_keys(Keep: tl.tuple, keys: tl.tensor, present: tl.tensor) -> tl.tensor:
    return present if Keep is None else tl.load(Keep[0] + keys, present, other=0) != 0
