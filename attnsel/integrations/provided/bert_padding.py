"""`flash_attn.bert_padding`: between a padded batch and its tokens end to end."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def index_first_axis(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return rows.index_select(0, indices)


def index_put_first_axis(
    values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int
) -> torch.Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor,
    unused_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The kept tokens, their places in the batch, the offsets, the longest and the used lengths."""
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    lengths, indices = kept.sum(1), kept.flatten().nonzero()[:, 0]
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    offsets = F.pad(lengths, (1, 0)).cumsum(0).int()
    return tokens, indices, offsets, int(lengths.max()), used.sum(1).int()


def pad_input(
    hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int
) -> torch.Tensor:
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])
