"""torch's FlexAttention, which is a fused kernel only once it is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

import torch
from torch.nn.attention.flex_attention import flex_attention

from attnsel.compat import intercept, state
from attnsel.core.call import Call, Result
from attnsel.core.spec import CallSpec


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """`mask` has the shape of the scores, which may be a view."""

    def masked(score: torch.Tensor, *place: torch.Tensor) -> torch.Tensor:
        if mask is None:
            return torch.where(place[2] >= place[3], score, float("-inf"))
        if mask.dtype == torch.bool:
            return torch.where(mask[place], score, float("-inf"))
        return score + mask[place]

    score_mod = masked if is_causal or mask is not None else None
    output = flex_attention(query, key, value, score_mod, scale=scale)
    assert isinstance(output, torch.Tensor)
    return output


@functools.lru_cache(maxsize=256)
def _compiled(form: Hashable) -> Callable[..., torch.Tensor]:
    """Each form gets a copy of the code, since torch compiles one function only 8 times."""
    return torch.compile(intercept.renamed_copy(attend, f"flex_{hash(form):x}"), fullgraph=True)


def run(spec: CallSpec, call: Call) -> Result:
    query, key, _ = call.tensors
    mask, options = call.mask, (spec.causal, spec.softmax_scale)
    form = (query.device, query.dtype, query.shape[3], call.needs_gradient, options)
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    # torch specialises on each of these.
    ones = tuple(size == 1 for size in (*query.shape, key.shape[2]))
    layouts = tuple(x.is_contiguous() for x in call.tensors)
    masking = None if mask is None else (mask.dtype, tuple(s == 0 for s in mask.stride()))
    with state.compiler_inside_op():
        output = _compiled((form, ones, layouts, masking))(*call.tensors, mask, *options)
    state.allow_retaining(output)
    return Result(output)
