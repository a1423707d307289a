"""A hash of tensors' values, on their device, at the cost of reading them once."""

from __future__ import annotations

from collections.abc import Iterable

import torch

MOST_ELEMENTS = 2**22  # of a tensor that is hashed whole
_ROWS_WHOLE = 4  # which show a change in the order of the channels
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()]).flatten().long()


def fingerprint(
    by_rows: Iterable[torch.Tensor], whole: Iterable[torch.Tensor] = ()
) -> torch.Tensor:
    """One integer. A [B, H, S, D] tensor in `by_rows` counts by the sum of each row."""
    parts = list(map(_bits, whole))
    for each in by_rows:
        sums = each.sum(3, dtype=torch.promote_types(each.dtype, torch.float32))
        parts += [_bits(sums), _bits(each[:, :, :_ROWS_WHOLE])]
    bits = torch.cat(parts)
    places = torch.arange(1, 2 * len(bits), 2, device=bits.device)
    # Cubed, so that changes at evenly spaced places do not cancel. The products wrap round.
    return (bits * places * places * places).sum()
