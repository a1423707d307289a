"""A hash of tensors' values, on their device, at the cost of reading them once."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

MOST_ELEMENTS = 2**22  # of a tensor that is hashed whole
_ROWS_WHOLE = 4  # which show a change in the order of the heads or the channels
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits, in the widest integers that its layout allows."""
    sizes = (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])
    per_word = math.gcd(8 // tensor.element_size(), *sizes) if tensor.stride(-1) == 1 else 1
    return tensor.view(_INTEGERS[per_word * tensor.element_size()])


def fingerprint(
    by_rows: Iterable[torch.Tensor], whole: Iterable[torch.Tensor] = ()
) -> torch.Tensor:
    """One integer. A [B, H, S, D] tensor in `by_rows` counts by the sum of each token's bits."""
    parts = list(map(_words, whole))
    for words in map(_words, by_rows):
        parts += [words.sum((1, 3), dtype=words.dtype), words[:, :, :_ROWS_WHOLE]]
    bits = torch.cat([each.flatten().long() for each in parts])
    places = torch.arange(1, 2 * len(bits), 2, device=bits.device)
    # Mixed, so that changes of a word's top bit, or at evenly spaced places, do not cancel.
    return ((bits ^ bits >> 29) * places**3).sum()
