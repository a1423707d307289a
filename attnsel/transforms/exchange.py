"""Moving tensors between the ranks of a process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


def _swap(parts: torch.Tensor, group: Any) -> torch.Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


class _Exchange(torch.autograd.Function):
    """Part i goes to rank i, and the result's part i comes from it."""

    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return _swap(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _swap(gradient, ctx.group), None


def regroup(tensor: torch.Tensor, split: int | None, join: int, group: Any) -> torch.Tensor:
    """Deal out one dim, or with None send all of it to everyone, and join what comes back."""
    size = dist.get_world_size(group)
    parts = [tensor] * size if split is None else tensor.chunk(size, split)
    received: torch.Tensor = _Exchange.apply(torch.stack(list(parts)), group)  # type: ignore[no-untyped-call]
    return torch.cat(received.unbind(), join)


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
