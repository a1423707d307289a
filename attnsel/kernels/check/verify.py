"""Proving on this device that the check's kernels compile, find a wrong head, and mend it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.advice.messages import one_line
from attnsel.core.tensors import relative_error
from attnsel.kernels.check import gradients, outputs
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.forward.variants import gpu_of
from attnsel.kernels.program import run_once
from attnsel.kernels.verify import trial_edges
from attnsel.masks.convert import from_edges

_QUERIES, _KEYS, _TOLERANCE = 200, 333, 0.02


class Form(NamedTuple):
    """Everything that the kernels are compiled for."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    mask: tuple[torch.dtype, bool] | None
    """Its dtype, and whether it has rows."""
    rules: Rules
    has_lse: bool
    backward: bool


def _error(form: Form) -> float:
    """The second head is wrong, and must be the only one that is redone."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    lengths = (_QUERIES, _KEYS, _KEYS, _QUERIES)
    *tensors, gradient = (draw(1, 2, n, form.head_dim).to(form.dtype) for n in lengths)
    query, key, value = (x.double() for x in tensors)
    rules = form.rules._replace(max_error=0.05, scale=form.head_dim**-0.5)
    logits, mask = query @ key.mT * rules.scale, None
    if form.mask is not None and form.mask[0] == torch.int32:
        mask = trial_edges(_QUERIES, _KEYS)
        logits += from_edges(mask, _KEYS).log()
    elif form.mask is not None:
        mask = draw(1, 1, _QUERIES if form.mask[1] else 1, _KEYS)
        mask = mask > -0.5 if form.mask[0] == torch.bool else mask.to(form.mask[0])
        logits += mask.log() if mask.dtype == torch.bool else mask
    if rules.causal:
        logits += torch.ones_like(logits).tril().log()
    weights, lse, dp = logits.softmax(3), logits.logsumexp(3), gradient.double() @ value.mT
    ds = weights * (dp - (weights * dp).sum(3, keepdim=True)) * rules.scale

    def moved(x: torch.Tensor) -> torch.Tensor:
        dtype = x.dtype if x.dtype != torch.float64 else form.dtype if x.dim() == 4 else torch.float
        return x.to(form.device, dtype)

    right, others = [weights @ value, *[lse] * form.has_lse], []
    if form.backward:
        right, others = (
            [ds @ key, ds.mT @ query, weights.mT @ gradient.double()],
            [*right, gradient],
        )
    found = list(map(moved, right))
    for each in found:
        each[:, 1] *= 0.8
    launcher = functools.partial(
        (gradients if form.backward else outputs).mend, gpu_of(form.device)
    )
    inputs = (*map(moved, tensors), None if mask is None else moved(mask), *map(moved, others))
    no_lse = [None] * (not form.has_lse)
    (verdicts,) = run_once(functools.partial(launcher, rules), *inputs, *found, *no_lse)
    errors = torch.tensor(list(map(relative_error, found, right)), device="cpu")
    return float(errors.max()) if verdicts[:, 1].tolist() == [0, 1] else 1.0


@functools.cache
def failure(form: Form) -> str | None:
    """Why the kernels cannot check such calls, if they cannot."""
    if state.is_capturing(form.device):
        raise RuntimeError("attnsel: run this call once before capturing it in a CUDA graph.")
    try:
        error = _error(form)
    except torch.OutOfMemoryError:
        raise
    except Exception as raised:
        return f"the error check failed with {one_line(raised)}"
    return None if error < _TOLERANCE else f"the error check was off by {error:.2f} against float64"
