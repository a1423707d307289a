"""One sparse call: sort, choose tiles, run them on the INT8 kernel, and measure the error."""

from __future__ import annotations

import functools
import math

import torch

from attnsel.core.sparse import Sparse
from attnsel.kernels import portable, variants
from attnsel.kernels.scheme import padded_head_dim
from attnsel.sparse.order import moment_root, sample_of, sorted_order, take
from attnsel.sparse.tiles import Tiles, in_groups

SAMPLE_ROWS = 256  # of each head to choose its density, and as many others to measure its error
_OUTLIERS = 512  # queries that see every key, and keys that every query sees
_MARGIN = 0.9  # of the budget, for the rows that were not sampled
_INT8_ERROR = 0.016
_PARTS = 6  # planning a head takes about this many times the memory of its q, k and v


def run_tiles(
    tensors: list[torch.Tensor], count: torch.Tensor, scale: float, kept: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and log-sum-exp of sorted [heads, S, D] tensors, over the `kept` tiles."""
    query, key, value = (x[None] for x in tensors)
    lists = kept.argsort(dim=2, descending=True, stable=True).int(), kept.sum(2, dtype=torch.int32)
    (variant,) = variants.variants(variants.gpu_of(query.device), query.shape[3], "int8")
    variant = variant._replace(attend=functools.partial(variant.attend, tile_lists=lists))  # type: ignore[call-arg]
    # With a mask, every key is in K's mean. So a NaN shows even if its tile is skipped.
    keep = torch.arange(key.shape[2], device=key.device)[None] < count
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return variant(query, key, value, keep, False, scale, lse)[0], lse[0]


def _spaced_rows(query: torch.Tensor, offset: float) -> torch.Tensor:
    """In the sorted order, so that every kind of query has its share."""
    steps = torch.arange(SAMPLE_ROWS, device=query.device) + offset
    return (steps * (query.shape[1] / SAMPLE_ROWS)).long()


def _attend_heads(
    tensors: list[torch.Tensor],
    keep: torch.Tensor,
    scale: float,
    options: Sparse,
    out: torch.Tensor,
) -> torch.Tensor:
    """Fills `out`. Returns the sums over the heads of density, squared error and squared size."""
    # What is not finite reaches the output through the kernel, and must not upset the choice.
    query, key, value = (x.float().nan_to_num_(0, 0, 0) for x in tensors)
    key, value = (x.masked_fill_(~keep[:, None], 0) for x in (key, value))
    key_mean, count = sample_of(key, keep).mean(1, keepdim=True), keep.sum()
    query, key = query.mul_(scale), key.sub_(key_mean)
    everyone = keep.new_ones(query.shape[1])
    query_root, key_root = (
        moment_root(sample_of(query, everyone)),
        moment_root(sample_of(key, keep)),
    )
    outliers = min(_OUTLIERS, query.shape[1] // 32, key.shape[1] // 32)
    query_order = sorted_order(query, everyone, key_root, outliers)
    key_order = sorted_order(key, keep, query_root, outliers)

    has_wgmma = variants.gpu_of(query.device).has_wgmma
    shape = portable.tiling(has_wgmma, padded_head_dim(query.shape[2]), "int8")
    key, value = (in_groups(take(x, key_order), shape.keys) for x in (key, value))
    query = take(query, query_order)
    tiles = Tiles(query, key, value, count, shape.rows)
    places = tiles.places(query_root, outliers)
    if options.density is None:
        allowed = math.sqrt(max((_MARGIN * options.max_error) ** 2 - _INT8_ERROR**2, 0))
        kept = places < tiles.density_for(allowed, places, _spaced_rows(query, 0.25))[:, None, None]
    else:
        kept = places < options.density
    kept, skipped = kept & tiles.whole, ~kept & tiles.whole

    in_order = list(map(take, tensors, (query_order, key_order, key_order)))
    output, lse = run_tiles(in_order, count, scale, kept)
    tiles.add_summaries(output, lse - (query * key_mean).sum(2), skipped)
    out.scatter_(1, query_order[..., None].expand_as(output), output)

    rows = _spaced_rows(query, 0.75)
    exact = tiles.exact(rows)
    density = 1 - skipped.float().mean(1).sum(1) * shape.keys / count.clamp_min(1)
    return torch.stack(
        [density.sum(), (output[:, rows] - exact).square().sum(), exact.square().sum()]
    )


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    scale: float,
    options: Sparse,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """On [B, H, S, D]: the output, the mean density and the estimated error. Nothing is read."""
    batch, heads = query.shape[:2]
    keep = key.new_ones(key.shape[2], dtype=torch.bool) if keep is None else keep
    output, step, sums = variants.empty_output(query), max(batch * heads // _PARTS, 1), []
    with variants.device_of(query.device):
        for sample, kept in enumerate(keep.expand(batch, -1)):
            for first in range(0, heads, step):
                *tensors, out = (
                    x[sample, first : first + step] for x in (query, key, value, output)
                )
                sums.append(_attend_heads(tensors, kept, scale, options, out))
    density, squared_error, squared_size = torch.stack(sums).sum(0)
    return output, density / (batch * heads), (squared_error / squared_size.clamp_min(1e-30)).sqrt()


@functools.cache
def verify(kernel_key: variants.KernelKey) -> None:
    """Raise unless the kernel, with every tile in its lists, matches float64 on this device."""
    tensors, keep, scale, scores = variants.seeded_call(kernel_key)
    assert keep is not None
    query, key, value, keep = (x.to(kernel_key.device) for x in (*tensors, keep))
    actual = attend(query, key, value, keep, scale, Sparse(density=1))[0].cpu()
    expected = scores.softmax(-1) @ tensors[2].double()
    error = float((actual - expected).norm() / expected.norm())
    if not error < variants.TOLERANCE:
        raise RuntimeError(f"it had a relative error of {error:.2f} against float64")
