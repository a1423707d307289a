"""Running a large call a few heads at a time, so that their temporaries share one workspace."""

from __future__ import annotations

from collections.abc import Iterator

import torch

QUERY_BYTES = 200 * 2**20  # of one group, which still fills any GPU many times over
Index = tuple[slice, slice]


def head_groups(query: torch.Tensor, key: torch.Tensor) -> Iterator[tuple[Index, Index]]:
    """Indices into the query and into the key: some samples, or some heads of one sample."""
    batch, kv_heads = key.shape[:2]
    group, parts = query.shape[1] // kv_heads, -(-query.nbytes // QUERY_BYTES)
    samples, heads = -(-batch // parts), -(-kv_heads // -(-parts // batch))
    for first in range(0, batch, samples):
        for head in range(0, kv_heads, heads):
            some = slice(first, first + samples)
            yield (
                (some, slice(head * group, (head + heads) * group)),
                (some, slice(head, head + heads)),
            )


def keep_of(keep: torch.Tensor | None, index: Index) -> torch.Tensor | None:
    return keep if keep is None or len(keep) == 1 else keep[index[0]]
