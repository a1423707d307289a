"""torch's FlexAttention, which is a fused kernel only once it is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from attnsel.compat import intercept, state
from attnsel.core.call import Call, Result
from attnsel.core.spec import CallSpec
from attnsel.masks.runs import runs_of

_TILE = 128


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


def attend_tiles(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: BlockMask, scale: float
) -> torch.Tensor:
    output = flex_attention(query, key, value, block_mask=tiles, scale=scale)
    assert isinstance(output, torch.Tensor)
    return output


def block_mask(edges: torch.Tensor, keys: int, runs: int) -> BlockMask:
    """From a mask's edges, of which only so many runs are in use."""
    queries = edges.shape[2]
    rows = torch.arange(-(-queries // _TILE) * _TILE, device=edges.device).clamp_max(queries - 1)
    bounds = edges[:, 0, rows, : 2 * runs].permute(2, 0, 1).contiguous()  # [edges, B, rows]
    first = torch.arange(0, keys, _TILE, device=edges.device)
    is_seen = is_whole = first < 0
    for start, stop in bounds.unflatten(0, (runs, 2)).unflatten(3, (-1, _TILE))[..., None]:
        is_seen = is_seen | ((start < first + _TILE) & (first < stop) & (start < stop)).any(2)
        is_whole = is_whole | ((start.amax(2) <= first) & (first + _TILE <= stop.amin(2)))

    def sees(sample: torch.Tensor, _: object, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = (bounds[0, sample, row] <= key) & (key < bounds[1, sample, row])
        for edge in range(2, bounds.shape[0], 2):
            seen = seen | (
                (bounds[edge, sample, row] <= key) & (key < bounds[edge + 1, sample, row])
            )
        return seen

    lists = []
    for flags in (each[:, None].int() for each in (is_seen & ~is_whole, is_whole)):
        lists += [flags.sum(3).int(), flags.argsort(dim=3, descending=True, stable=True).int()]
    return BlockMask.from_kv_blocks(*lists, _TILE, sees, (queries, keys))  # type: ignore[arg-type, call-arg]


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., torch.Tensor], form: Hashable) -> Callable[..., torch.Tensor]:
    """Each form gets a copy of the code, since torch compiles one function only 8 times."""
    return torch.compile(intercept.renamed_copy(function, f"flex_{hash(form):x}"), fullgraph=True)


def run(spec: CallSpec, call: Call) -> Result:
    query, key, _ = call.tensors
    mask, options = call.mask, (spec.causal, spec.softmax_scale)
    form = (query.device, query.dtype, query.shape[3], call.needs_gradient, options)
    # torch specialises on each of these.
    ones = tuple(size == 1 for size in (*query.shape, key.shape[2]))
    layouts = tuple(x.is_contiguous() for x in call.tensors)
    function: Callable[..., torch.Tensor]
    if mask is not None and mask.dtype == torch.int32:
        runs, edges = runs_of(call), mask
        masking: Hashable = (count := runs.blocks.form.runs)
        tiles = runs.lowered(("flex", len(edges)), lambda: block_mask(edges, runs.keys, count))
        function, arguments = attend_tiles, [tiles, spec.softmax_scale]
    else:
        mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        masking = None if mask is None else (mask.dtype, tuple(s == 0 for s in mask.stride()))
        function, arguments = attend, [mask, *options]
    with state.compiler_inside_op():
        output = _compiled(function, (form, ones, layouts, masking))(*call.tensors, *arguments)
    state.allow_retaining(output)
    return Result(output)
