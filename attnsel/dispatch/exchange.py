"""Moving tensors between the ranks of a process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


def _swap(tensor: torch.Tensor, split: int | None, group: Any) -> torch.Tensor:
    """Part i goes to rank i, and the result's part i comes from it."""
    size = dist.get_world_size(group)
    parts = torch.stack([tensor] * size if split is None else list(tensor.chunk(size, split)))
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


class _Regroup(torch.autograd.Function):
    """It returns a new tensor. Compiled by torch 2.11, one filled in place gets zero gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, split: int | None, join: int, group: Any) -> Any:
        ctx.split, ctx.join, ctx.group = split, join, group
        return torch.cat(_swap(tensor, split, group).unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        parts = _swap(gradient, ctx.join, ctx.group)
        joined = parts.sum(0) if ctx.split is None else torch.cat(parts.unbind(), ctx.split)
        return joined, None, None, None


def regroup(tensor: torch.Tensor, split: int | None, join: int, group: Any) -> torch.Tensor:
    """Deal out one dim, or with None send all of it to everyone, and join what comes back."""
    return _Regroup.apply(tensor, split, join, group)  # type: ignore[no-untyped-call, no-any-return]


def start_shift(
    tensors: Sequence[torch.Tensor], length: int, group: Any
) -> Callable[[], list[torch.Tensor]]:
    """Send contiguous [B, H, S, D] tensors to the next rank, and go on computing.

    The function that is returned waits for the previous rank's, whose S is `length`.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    after, before = (dist.get_global_rank(group, (rank + step) % size) for step in (1, -1))
    arriving = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in tensors]
    sends = [dist.P2POp(dist.isend, x, after, group) for x in tensors]
    receipts = [dist.P2POp(dist.irecv, x, before, group) for x in arriving]
    transfers = dist.batch_isend_irecv(sends + receipts)

    def wait() -> list[torch.Tensor]:
        while transfers:  # each holds its tensor
            transfers.pop().wait()
        return arriving

    return wait
