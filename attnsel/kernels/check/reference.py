"""The check in plain torch: the kernels' specification, which also serves where they cannot run."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from attnsel.core.call import Call, Result
from attnsel.kernels.check import scheme
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.forward.reference import balancing_gains
from attnsel.kernels.scheme import noise_per_norms, padded_head_dim
from attnsel.masks import convert

Exact = Callable[[Call], Result]
"""Attention with the call's scale, and without `is_causal`."""


def _squared_norms(x: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    norms: torch.Tensor = torch.linalg.vector_norm(x, dim=-1, dtype=wide)
    return norms.square().float()


def _pick(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each head's own rows of a [B or 1, H or 1, S or 1, ...] tensor."""
    if x.shape[2] == 1 and x.dim() == 4:
        return x
    batch, heads = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return x[batch[:, None, None], heads[:, None], rows]


def with_rows(call: Call, rows: torch.Tensor, causal: bool) -> Call:
    """The call for these queries alone, with all its masking in one mask."""
    mask = None if call.mask is None else _pick(call.mask, rows)
    if causal:
        mask = torch.arange(call.key.shape[2], device=rows.device) <= rows[..., None]
    query = _pick(call.query, rows).expand(-1, -1, rows.shape[2], -1)
    return Call(query, call.key, call.value, mask)


def without_hidden_keys(call: Call) -> Call:
    """What a key mask hides need not be finite."""
    if call.mask is None or not convert.is_key_mask(call.mask):
        return call
    key, value = (torch.where(call.mask.mT, x, 0.0) for x in (call.key, call.value))
    return call.with_tensors(call.query, key, value)


def draw(
    sizes: torch.Tensor, reaches: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Along the last dim: the rows, and how many rows each of them stands for."""
    chances = torch.full_like(sizes, scheme.EVEN / sizes.shape[-1])
    shares = (scheme.BY_SIZE, scheme.BY_BOTH, scheme.BY_REACH)
    for share, weights in zip(shares, (sizes, sizes * reaches, reaches), strict=True):
        total = weights.sum(-1, keepdim=True)
        chances += torch.where((total > 1e-36) & (total < 1e36), weights * (share / total), 0.0)
    ends = (chances * 2**48).long().cumsum(-1)  # a sum of integers has the same bits in every run
    draws, step = torch.arange(count, device=sizes.device), ends[..., -1:] / count
    targets = (draws + 0.25 + 0.5 * (draws * scheme.GOLDEN_RATIO).frac()) * step
    rows = torch.searchsorted(ends, targets.long(), right=True).clamp_max(sizes.shape[-1] - 1)
    return rows, step / 2**48 / chances.gather(-1, rows)


def estimate(terms: torch.Tensor, total: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From each sample's share of a squared error: the relative error; its square with a margin."""
    shares = terms / terms.sum(-1, keepdim=True).clamp_min(1e-37) - 1 / terms.shape[-1]
    squared = terms.sum(-1) / total.clamp_min(1e-37) + 0 * total
    return squared.sqrt(), squared * (1 + shares.norm(dim=-1))


def _reaches_and_key_peaks(call: Call, rules: Rules) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's squared norm, and the largest of its centred keys."""
    query, key, group = call.query, call.key, call.query.shape[1] // call.key.shape[1]
    is_masked = call.mask is not None and convert.is_key_mask(call.mask)
    kept = call.mask.mT if call.mask is not None and is_masked else key.new_ones(1, 1, 1, 1) > 0
    mean = key.mean(2, keepdim=True) / kept.float().mean(2, keepdim=True).clamp_min(1e-9)
    key = (key - mean.to(key.dtype)).masked_fill_(~kept, 0.0)
    if not rules.balanced:
        return _squared_norms(query), _squared_norms(key).amax(2).repeat_interleave(group, 1)
    key = key.repeat_interleave(group, 1)
    gains = balancing_gains(query, key)
    return _squared_norms(query * gains), _squared_norms(key / gains).amax(2)


def _around_windows(
    relative: torch.Tensor, rows: torch.Tensor, length: int, max_error: float
) -> torch.Tensor:
    """Bool [..., blocks]: from the sample before a window that is off, to the one after it."""
    clipped = relative.clamp_max(scheme.ROW_BUDGETS * max_error).square()
    is_off = (
        clipped.unfold(-1, scheme.WINDOW, 1).mean(-1).sqrt() > scheme.WINDOW_BUDGETS * max_error
    )
    edges = F.pad(F.pad(rows, (1, 0)), (0, 1), value=length)[..., None] // scheme.BLOCK
    blocks, span = torch.arange(-(-length // scheme.BLOCK), device=rows.device), scheme.WINDOW + 1
    is_near = (edges[..., :-span, :] <= blocks) & (blocks <= edges[..., span:, :])
    return (is_near & is_off[..., None]).any(-2)


def judge_output(
    call: Call, result: Result, rules: Rules, exact: Exact
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each head's error once its blocks are redone; whether all of it must be; those blocks."""
    sizes, (reaches, key_peaks) = _squared_norms(result.out), _reaches_and_key_peaks(call, rules)
    rows, spread = draw(sizes, reaches, rules.samples(sizes.shape[2]))
    right = exact(with_rows(call, rows, rules.causal))
    errors = _squared_norms(_pick(result.out, rows).float() - right.out)
    if rules.judges_lse and result.lse is not None and right.lse is not None:
        gaps = torch.where(right.lse == -torch.inf, 0.0, result.lse.gather(2, rows) - right.lse)
        errors += gaps.square() * _squared_norms(right.out)
    total, sizes = sizes.sum(2), sizes.gather(2, rows)
    squared = estimate(errors * spread, total)[1]

    noise = noise_per_norms(rules.scale, padded_head_dim(call.query.shape[3])) ** 2
    noises = (reaches.gather(2, rows) * noise * key_peaks[..., None]).clamp_max(scheme.WORST_ROW)
    worst = noises * sizes * spread.clamp_min(1) * (spread > scheme.SURE_SPREAD)
    is_within = (squared + worst.amax(2) / total.clamp_min(1e-37)).sqrt() <= rules.max_error
    relative = (errors / sizes.clamp_min(1e-37)).sqrt()
    blocks = _around_windows(relative, rows, call.query.shape[2], rules.max_error)
    error = estimate(errors * spread * ~blocks.gather(2, rows // scheme.BLOCK), total)[0]
    return error, ~is_within & (rules.max_error < torch.inf), blocks


def judge_gradients(
    call: Call, result: Result, gradient: torch.Tensor, found: list[torch.Tensor], rules: Rules
) -> torch.Tensor:
    """Bool [B, Hkv]: whether any of the head's dq, dk and dv is over budget."""
    assert result.lse is not None
    (batch, kv_heads, length, _), group = call.key.shape, call.query.shape[1] // call.key.shape[1]
    query, gradient, (dq, dk, dv) = call.query.float(), gradient.float(), found
    key, value = (x.float().repeat_interleave(group, 1) for x in call.tensors[1:])
    every_row, every_key = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    bias = (
        key.new_zeros(1, 1, 1, length)
        if call.mask is None
        else convert.additive(call.mask, key.dtype)
    )

    def judge(terms: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        limit = scheme.GRADIENT_BUDGETS * rules.max_error
        is_within = estimate(terms, sizes.sum(2))[1].sqrt() <= limit
        return ~is_within.view(batch, kv_heads, -1).all(2) & (limit < torch.inf)

    sizes = _squared_norms(dq)
    rows, spread = draw(sizes, _squared_norms(query), rules.samples(len(every_row)))
    seen = (_pick(bias, rows) > -torch.inf) & ~((every_key > rows[..., None]) & rules.causal)
    logits = (_pick(query, rows) @ key.mT * rules.scale + _pick(bias, rows)).where(seen, -torch.inf)
    weights, dp = logits.softmax(3).where(seen, 0.0), _pick(gradient, rows) @ value.mT
    right = weights * (dp - (weights * dp).sum(3, keepdim=True)) @ key * rules.scale
    is_over = judge(_squared_norms(_pick(dq, rows) - right) * spread, sizes)

    keys, spread = draw(_squared_norms(dk), _squared_norms(dv), rules.samples(length))
    own = keys.repeat_interleave(group, 1)
    seen = (_pick(bias.mT, own) > -torch.inf) & ~((own[..., None] > every_row) & rules.causal)
    logits = _pick(key, own) @ query.mT * rules.scale + _pick(bias.mT, own) - result.lse[:, :, None]
    weights, delta = logits.exp().where(seen, 0.0), (gradient * result.out).sum(3)[:, :, None]
    ds = weights * (_pick(value, own) @ gradient.mT - delta)
    for lossy, parts in ((dk, ds @ query * rules.scale), (dv, weights @ gradient)):
        right = parts.unflatten(1, (kv_heads, group)).sum(2)
        is_over |= judge(_squared_norms(_pick(lossy, keys) - right) * spread, _squared_norms(lossy))
    return is_over
