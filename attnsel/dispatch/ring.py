"""Ring attention: each rank keeps its queries, and the ranks' keys and values pass by.

Half of the heads go round at a time. So beside its own shard of K and V, a rank holds half a shard
that it computes on and half a shard that is arriving.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from attnsel.adapters.transforms import split
from attnsel.compat import state
from attnsel.core.call import Call, Options, Result, Run, joined
from attnsel.core.errors import UsageError, no_second_derivatives
from attnsel.core.spec import CallSpec
from attnsel.dispatch.context import Context, RunIn
from attnsel.dispatch.exchange import regroup, start_shift
from attnsel.masks.classify import largest_norms, padding_as_bools
from attnsel.masks.convert import snapshot

Tensors = tuple[torch.Tensor, ...]


class _Ring(NamedTuple):
    """One call for some of the heads, without its q, k and v."""

    run: Run
    group: Any
    lengths: list[int]
    """Each rank's keys."""
    mask: torch.Tensor | None
    """Over the keys of all ranks."""

    def attend(self, owner: int, *tensors: torch.Tensor, kept: Result | None = None) -> Tensors:
        """To the keys of one rank: the output, and the log-sum-exp as [B, H, Sq, 1]."""
        query, key, value = tensors
        mask = None if self.mask is None else self.mask.split(self.lengths, 3)[owner]
        result = self.run(Call(query, key, value, mask, kept=kept))
        assert result.lse is not None
        return result.out, result.lse[..., None]

    def circulate(self, key: torch.Tensor, value: torch.Tensor, visit: Callable[..., None]) -> None:
        """Call `visit(owner, key, value)` for each rank, while the next rank's are on their way."""
        rank, size = dist.get_rank(self.group), len(self.lengths)
        held = [key.contiguous(), value.contiguous()]
        for step in range(size - 1):
            owner = (rank - step) % size
            wait = start_shift(held, self.lengths[owner - 1], self.group)
            try:
                visit(owner, *held)
            finally:
                held = wait()
        visit((rank + 1) % size, *held)


def _share(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Of a row's weight, from two log-sum-exps. A row that sees no key has none."""
    return torch.where(part == -torch.inf, 0.0, (part - whole).exp())


def _forward(ring: _Ring, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Tensors:
    wide = torch.promote_types(query.dtype, torch.float32)
    out = query.new_zeros(*query.shape[:3], value.shape[3], dtype=wide)
    lse, dtype = torch.full_like(out[..., :1], -torch.inf), query.dtype

    def merge(owner: int, *block: torch.Tensor) -> None:
        nonlocal lse, dtype
        block_out, block_lse = ring.attend(owner, query, *block)
        lse, dtype = torch.logaddexp(lse, block_lse.to(wide)), block_out.dtype
        out.lerp_(block_out.to(wide), _share(block_lse, lse))

    ring.circulate(key, value, merge)
    return out.to(dtype), lse


class _RingAttention(torch.autograd.Function):
    """It saves its own shard alone. In backward, K and V go round again with their gradients."""

    @staticmethod
    def forward(ctx: Any, ring: _Ring, later: Run, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.ring = ring._replace(run=later, mask=snapshot(ring.mask))
        ctx.autocast = state.autocast_dtype(tensors[0].device.type)
        out, lse = _forward(ring, *tensors)
        ctx.save_for_backward(*tensors, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            reason = "create_graph is on; ring attention has no second derivatives."
            raise no_second_derivatives("attnsel", reason, "Use Ulysses attention.")
        ring, (query, key, value, out, lse) = ctx.ring, ctx.saved_tensors
        query_gradient = torch.zeros_like(query, dtype=lse.dtype)
        wait: Callable[[], list[torch.Tensor]] | None = None  # for the earlier ranks' sums

        def differentiate(owner: int, *block: torch.Tensor) -> None:
            nonlocal wait
            leaves = [x.detach().requires_grad_() for x in (query, *block)]
            with state.recomputing(query.device.type, ctx.autocast):
                block_out, block_lse = ring.attend(owner, *leaves, kept=Result(out, lse[..., 0]))
            # out is the sum of share * block_out over the blocks, and the shares sum to 1. A kernel
            # with a backward of its own takes the merged result for the block's, and so has a share
            # of 1 and needs nothing of the log-sum-exp.
            weighted = _share(block_lse, lse) * gradient
            of_lse = (weighted * (block_out.to(lse.dtype) - out)).sum(3, keepdim=True)
            used = 1 + bool(of_lse.any())
            found = torch.autograd.grad(
                (block_out, block_lse)[:used], leaves, (weighted, of_lse)[:used]
            )
            query_gradient.add_(found[0])
            sums = [x.to(lse.dtype) for x in found[1:]]
            if wait is not None:
                sums = [x.add_(mine) for x, mine in zip(wait(), sums, strict=True)]
            wait = start_shift([x.contiguous() for x in sums], ring.lengths[owner - 1], ring.group)

        ring.circulate(key, value, differentiate)
        assert wait is not None
        return None, None, query_gradient, *wait()


def _gathered(call: Call, group: Any, lengths: list[int]) -> Call:
    def whole(tensor: torch.Tensor) -> torch.Tensor:
        padded = F.pad(tensor, (0, 0, 0, max(lengths) - tensor.shape[2]))
        parts = regroup(padded, None, 2, group).chunk(len(lengths), 2)
        return torch.cat([x[:, :, :length] for x, length in zip(parts, lengths, strict=True)], 2)

    return call.with_tensors(call.query, whole(call.key), whole(call.value))


def _whole_mask(mask: torch.Tensor | None, keys: int) -> torch.Tensor | None:
    if mask is not None and (mask.dim() > 4 or mask.shape[-1:] not in [(), (1,), (keys,)]):
        raise UsageError(
            f"attn_mask has shape {list(mask.shape)}, and the ring has {keys} keys. "
            "Pass a [batch, 1, 1, keys] mask, over this rank's keys or over all."
        )
    return None if mask is None else mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, keys)


def around_ring(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    """On 4-D tensors. A call whose blocks cannot be merged runs on all the keys at once."""
    group: Any = state.process_group(options.ring)
    lengths = [call.key.shape[2]] * dist.get_world_size(group)
    if options.ring_is_uneven:
        lengths = regroup(
            torch.tensor(lengths[:1], device=call.key.device), None, 0, group
        ).tolist()
    options = options._replace(ring="", keeps_lse=False)
    mask, policy = _whole_mask(call.mask, sum(lengths)), context.policy

    def logit_bound() -> torch.Tensor:
        norms = regroup(largest_norms(call.query, call.key)[None], None, 0, group)
        return norms.amax(0).prod() * abs(
            CallSpec(call.query.shape, scale=options.scale).softmax_scale
        )

    # All ranks must decide alike, so only a mask that they share is judged by its values.
    if mask is not None and mask.is_floating_point() and mask.shape[2] == 1:
        mask = padding_as_bools(mask, logit_bound)
    is_bias = mask is not None and mask.dtype != torch.bool
    if is_bias or options.dropout_p or not (policy is None or policy.returns_lse):
        return run(context, _gathered(call, group, lengths), options)
    options, call = options._replace(return_lse=True), call.with_mask(mask)
    now, later = (
        functools.partial(run, each, options=options)
        for each in (context, context.aside(policy, context.training))
    )
    parts, heads = [], call.key.shape[1]
    for span in itertools.pairwise([*range(0, heads, max(heads // 2, 1)), heads]):
        some = split.part(call, split.HEADS, *span)
        ring = _Ring(now, group, lengths, some.mask)
        if call.needs_gradient:
            parts.append(Result(_RingAttention.apply(ring, later, *some.tensors)))  # type: ignore[no-untyped-call]
        else:
            parts.append(Result(_forward(ring, *some.tensors)[0]))
    return joined(parts, 1)
