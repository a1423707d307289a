"""Sorting each head's queries and keys by their nearest centroid, so that a tile's are alike."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnsel.kernels.forward.quantise import Statistics
from attnsel.kernels.forward.variants import GpuInfo
from attnsel.kernels.numerics import bound
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import padded_head_dim
from attnsel.kernels.sparse import centroids, scheme
from attnsel.kernels.sparse.byte_sort import BINS, CHUNK, place_tokens
from attnsel.kernels.sparse.centroids import frame_of, framed, half_squares
from attnsel.kernels.sparse.tokens import (
    SAMPLED_SCORES,
    load_rows,
    operand,
    scattered,
    strided,
    threshold,
)

_STEP = tl.constexpr(64)


class Sorted(NamedTuple):
    """In each order the outliers come first, the rarest of them foremost, and hidden keys last."""

    query: torch.Tensor  # [B, H, S, D], as they came
    key: torch.Tensor
    value: torch.Tensor
    query_order: torch.Tensor  # [B * H, Sq]
    key_order: torch.Tensor
    key_counts: torch.Tensor | None  # [B], when there is a mask
    moments: torch.Tensor
    roomy: bool
    """Whether shared memory holds several stages of a loop's loads."""

    @property
    def dims(self) -> dict[str, int]:
        """The head dim, and the same padded, as the kernels name them."""
        return {"HEAD_DIM": self.query.shape[3], "D": padded_head_dim(self.query.shape[3])}


@triton.jit(do_not_specialize=["Keep", "keep_batch", "side", "length", "longest"])
def _score_tokens(
    Scores: tl.tensor,  # [B * H, 2 sides, longest]
    X: tl.tuple,
    Keep: tl.tensor,
    Probes: tl.tensor,
    Moments: tl.tensor,
    keep_batch: tl.int32,
    side: tl.int32,
    length: tl.int32,
    longest: tl.int32,
    C: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A token's score has its rarity in the high bits, and its centroid in the low seven.

    Rarity is its size in the directions that few others use, as text's is among video.
    """
    batch_head = tl.program_id(0).to(tl.int64)
    slot, index = 2 * batch_head + side, tl.arange(0, C)
    Probes += (2 * slot * C + index[:, None]) * D + tl.arange(0, D)[None, :]
    centres, rare = (
        operand(tl.load(Probes), tl.bfloat16),
        operand(tl.load(Probes + C * D), tl.bfloat16),
    )
    frame, halves = frame_of(Moments, slot, D, D), half_squares(centres)[None, :]
    for start in range(
        bound(tl.program_id(1) * _STEP), bound(longest), bound(tl.num_programs(1) * _STEP)
    ):
        rows = start + tl.arange(0, _STEP)
        present = rows < length
        x = operand(
            framed(load_rows(X, batch_head, rows, present, HEAD_DIM, D), frame), tl.bfloat16
        )
        nearness = tl.dot(x, tl.trans(centres)) - halves
        tagged = nearness.to(tl.int32, bitcast=True) & -128 | index[None, :]
        nearest = tl.max(tagged.to(tl.float32, bitcast=True), 1).to(tl.int32, bitcast=True) & 127
        rarity = half_squares(tl.dot(x, tl.trans(rare)))
        scores = tl.where(rarity > 0, rarity, 0.0).to(tl.int32, bitcast=True) & -128 | nearest
        if Keep is not None:
            present &= tl.load(Keep + batch_head // X[1] * keep_batch + rows, present, other=0) != 0
        tl.store(Scores + slot * longest + rows, tl.where(present, scores, -1), rows < longest)


@triton.jit(do_not_specialize=["longest"])
def _bin_tokens(
    Bytes: tl.tensor,
    Histograms: tl.tensor,
    Scores: tl.tensor,
    share: tl.float32,
    longest: tl.int32,
) -> None:
    """A byte: below 127 for the rarest `share`, then by centroid, and 255 for the hidden."""
    slot, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(longest, CHUNK)
    Scores += slot * longest
    ordinary = threshold(tl.load(Scores + scattered(tl.arange(0, SAMPLED_SCORES), longest)), share)
    for chunk in range(bound(tl.program_id(1)), bound(chunks), bound(tl.num_programs(1))):
        rows = chunk * CHUNK + tl.arange(0, CHUNK)
        scores = tl.load(Scores + rows, rows < longest, other=-1)
        by_rarity = 126 - tl.minimum(scores - ordinary >> 19, 126)
        found = tl.where((scores > ordinary) & (share > 0), by_rarity, 127 + (scores & 127))
        found = tl.where(scores < 0, 255, found)
        tl.store(Bytes + slot * chunks * CHUNK + rows, found.to(tl.uint8))
        Histogram = Histograms + (slot * chunks + chunk) * BINS + tl.arange(0, BINS)
        tl.store(Histogram, tl.histogram(found, BINS))


def _orders(
    program: Recorder, scores: torch.Tensor, lengths: tuple[int, int], outliers: int
) -> list[torch.Tensor]:
    slots, longest = scores.shape
    chunks = -(-longest // CHUNK.value)
    binned = (
        program.empty(torch.uint8, slots, chunks, CHUNK.value),
        program.empty(torch.int32, slots, chunks, BINS.value),
    )
    arguments = (*binned, scores, outliers / longest, longest)
    program.launch(_bin_tokens, (slots, -(-chunks // 8)), *arguments, num_warps=8)
    orders = [program.empty(torch.int32, slots // 2, length) for length in lengths]
    program.launch(place_tokens, (slots, chunks), *orders, *binned, *lengths, num_warps=2)
    return orders


def sort_tokens(
    program: Recorder,
    gpu: GpuInfo,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    found: Statistics,
    outliers: int,
) -> Sorted:
    batch, heads, _, head_dim = query.shape
    roomy = gpu.has_wgmma and head_dim <= 128
    lengths = (query.shape[2], key.shape[2])
    dim, slots = padded_head_dim(head_dim), 2 * batch * heads
    count, longest = scheme.centroid_count(dim), max(lengths)

    samples = program.empty(query.dtype, slots, scheme.SAMPLED_TOKENS, dim)
    moments = program.empty(torch.float32, slots, centroids.CHUNKS.value, 2, dim)
    program.launch(
        centroids.sample_tokens, moments.shape[:2],
        samples, moments, strided(query), strided(key), found.order, found.counts, *lengths,
        HEAD_DIM=head_dim, D=dim,
    )  # fmt: skip
    probes = program.empty(torch.bfloat16, slots, 2, count, dim)
    if count != dim:  # the rare directions are a square, which then leaves a margin
        program.call(torch.Tensor.zero_, probes)
    program.launch(
        centroids.describe_sample, (slots, 2), probes, samples, moments,
        LEVELS=count.bit_length() - 1, D=dim, num_warps=8, num_stages=2 if dim < 256 else 1,
    )  # fmt: skip

    scores = program.empty(torch.int32, slots, longest)
    for side, (x, mask) in enumerate([(query, None), (key, keep)]):
        keep_batch = lengths[1] * (mask is not None and len(mask) > 1)
        program.launch(
            _score_tokens, (slots // 2, max(1, 4 * gpu.sm_count // slots)),
            scores, strided(x), mask, probes, moments, keep_batch, side, lengths[side], longest,
            C=count, HEAD_DIM=head_dim, D=dim,
            num_warps=8 if dim == 256 else 4, num_stages=3 if roomy else 1 + (dim < 256),
        )  # fmt: skip
    query_order, key_order = _orders(program, scores, lengths, outliers)
    return Sorted(query, key, value, query_order, key_order, found.counts, moments, roomy)
