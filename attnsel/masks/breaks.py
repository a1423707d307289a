"""Reading a 4-D mask as the few places where its pattern breaks, which describe it exactly.

A row's edges are the keys at which it turns from hidden to seen, or back. An edge is expected to go
on as it came through the two rows before: staying, or sliding by one key. A break is an edge that
was not expected, or one that was and is missing. Blocks and diagonals have breaks only at their
corners, and one changed element adds six.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attnsel.compat import state

Bound = Callable[[], torch.Tensor]

# Models hide a key by adding -10000, which bfloat16 rounds to -9984.
HIDING_GAP = 9000.0
_LEAD = 100.0  # of a kept key over a hidden one, after any logits are added
# A row of equal values is ordinary attention, until they are so large that they absorb the scores.
LARGEST_OFFSET = 2e4
_MOST_BREAKS = 8192
_ELEMENTS_AT_ONCE = 2**25


class Reading(NamedTuple):
    breaks: tuple[int, ...] | None
    """Rising places in [B, Sq, Sk + 2]. None if there are too many, or if the heads differ."""
    is_bias: bool = False
    """A float mask does more than keep or hide."""
    has_other_values: bool = False
    """Than zeros and ones."""
    is_outweighed: bool = False
    """The logits could give weight to a key that it hides."""

    def settled(self, reach: torch.Tensor | None) -> Reading:
        """Nothing more needs reading once a mask is dense, and no warning can be due."""
        is_dense = self.breaks is None or self.is_bias
        return Reading(None) if is_dense and (reach is None or self.has_other_values) else self


def kept_in(mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return mask
    return (mask == mask.amax(-1, keepdim=True)) & (mask != float("-inf"))


def _float_flaws(mask: torch.Tensor, kept: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    top = mask.amax(-1, keepdim=True)
    gap = torch.where(kept | (mask == -torch.inf), torch.inf, top - mask).amin()
    levels = (gap >= HIDING_GAP) & ((top.abs() <= LARGEST_OFFSET) | (top == -torch.inf)).all()
    return torch.stack([~levels, ~((mask == 0) | (mask == 1)).all(), gap < reach])


def _numbers(tensor: torch.Tensor) -> list[int]:
    """Under torch.func, a tensor has no memory for `tolist` to read."""
    return list(map(int, tensor)) if state.is_transforming() else tensor.tolist()


def read_in_torch(mask: torch.Tensor, reach: torch.Tensor | None, most: int) -> Reading:
    """A few rows at a time. A float mask must hide by more than `reach`."""
    _, _, rows, columns = mask.shape
    step, found, flaws = max(1, _ELEMENTS_AT_ONCE * rows // mask.numel()), [], []
    for start in range(0, rows, step):
        chunk = mask[:, :, max(start - 2, 0) : start + step]
        kept = kept_in(chunk)
        flaws += [] if reach is None else [_float_flaws(chunk, kept, reach)]
        if most < 0:
            continue
        padded = F.pad(kept[:, 0], (2, 2, max(2 - start, 0), 0))
        changes = padded[:, 1:] ^ padded[:, :-1]
        changes = changes[:, :, 1:] ^ changes[:, :, :-1]
        breaks = changes[:, 1:, 1:] ^ changes[:, :-1, :-1]
        most -= int(breaks.count_nonzero()) if (kept[:, 1:] == kept[:, :1]).all() else most + 1
        if most >= 0:
            sample, row, column = breaks.nonzero().cpu().unbind(1)
            found += _numbers((sample * rows + start + row) * (columns + 2) + column)
    flags = map(bool, _numbers(torch.stack(flaws).any(0)) if flaws else ())
    return Reading(tuple(sorted(found)) if most >= 0 else None, *flags).settled(reach)


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    """Triton may be missing, or unable to compile."""
    mask = torch.ones(1, 1, 40, 48, dtype=torch.bool, device=device).tril()
    try:
        from attnsel.masks.breaks_kernel import read_in_one_pass

        return read_in_one_pass(mask, None, 64) == read_in_torch(mask, None, 64)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def read(mask: torch.Tensor, logit_bound: Bound) -> Reading:
    """This waits for the GPU. A mask with one row may have any number of holes."""
    batch, _, rows, columns = mask.shape
    most = batch * (columns + 2) if rows == 1 else _MOST_BREAKS + 32 * batch
    reach = None if mask.dtype == torch.bool else 2 * logit_bound() + _LEAD
    is_plain = mask.is_cuda and not state.why_opaque(mask, mask, mask, None)
    if is_plain and mask.element_size() < 8 and _has_kernel(mask.device):
        from attnsel.masks.breaks_kernel import read_in_one_pass

        return read_in_one_pass(mask, reach, most)
    return read_in_torch(mask, reach, most)
