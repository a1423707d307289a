"""Finding ordered centroids, and rare directions, in a sample of each head's queries and keys.

A side is the queries (0) or the keys (1). Two keys are alike if the queries score them alike, so
each channel of one side is weighted by the size that it has on the other.
"""

import triton
import triton.language as tl

from attnsel.kernels.sparse import scheme
from attnsel.kernels.sparse.tokens import finite, kept_count, load_rows, operand, scattered

TOKENS = tl.constexpr(scheme.SAMPLED_TOKENS)
CHUNK = tl.constexpr(64)
CHUNKS = tl.constexpr(scheme.SAMPLED_TOKENS // CHUNK.value)
LEAST_GAIN = tl.constexpr(scheme.LEAST_GAIN)
POWER_ITERATIONS = tl.constexpr(scheme.POWER_ITERATIONS)
SQUARINGS = tl.constexpr(scheme.SQUARINGS)


@triton.jit(do_not_specialize=["query_length", "key_length"])
def sample_tokens(
    Samples: tl.tensor,  # [B * H, 2 sides, TOKENS, D]
    Moments: tl.tensor,  # [B * H, 2 sides, CHUNKS, 2, D]: the sums of x, and of its square
    Q: tl.tuple,
    K: tl.tuple,
    Kept: tl.tensor,  # [B, Sk]: the kept keys, first
    Counts: tl.tensor,
    query_length: tl.int32,
    key_length: tl.int32,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    slot, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch_head, index = slot // 2, chunk * CHUNK + tl.arange(0, CHUNK)
    if slot % 2 == 0:
        x = load_rows(Q, batch_head, scattered(index, query_length), index >= 0, HEAD_DIM, D)
    else:
        count = kept_count(K, Counts, batch_head, key_length)
        rows = scattered(index, count)
        present = rows < count
        if Kept is not None:
            rows = tl.load(Kept + batch_head // K[1] * key_length + rows, present).to(tl.int64)
        x = load_rows(K, batch_head, rows, present, HEAD_DIM, D)
    x, channels = finite(x), tl.arange(0, D)
    tl.store(Samples + (slot * TOKENS + index[:, None]) * D + channels[None, :], x)
    Moments += (slot * CHUNKS + chunk) * 2 * D + channels
    tl.store(Moments, tl.sum(x.to(tl.float32), 0))
    tl.store(Moments + D, tl.sum(x.to(tl.float32) * x.to(tl.float32), 0))


@triton.jit
def moments(Moments: tl.tensor, slot: tl.tensor, W: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """The mean, and the mean square, of each of the first W channels."""
    Moments += (slot * CHUNKS + tl.arange(0, CHUNKS)[:, None]) * 2 * D + tl.arange(0, W)[None, :]
    return tl.sum(tl.load(Moments), 0) / TOKENS, tl.sum(tl.load(Moments + D), 0) / TOKENS


@triton.jit
def _other_sizes(
    Moments: tl.tensor, slot: tl.tensor, W: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    mean, size = moments(Moments, slot ^ 1, W, D)
    return tl.where(slot % 2 == 0, tl.maximum(size - mean * mean, 0.0), size)  # keys are centred


@triton.jit
def frame_of(Moments: tl.tensor, slot: tl.tensor, W: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """The means and the gains that `framed` applies to one side's first W channels."""
    usual = tl.sum(_other_sizes(Moments, slot, D, D), 0) / D + 1e-30
    gain = tl.sqrt(_other_sizes(Moments, slot, W, D) / usual + LEAST_GAIN)
    return moments(Moments, slot, W, D)[0], gain


@triton.jit
def framed(x: tl.tensor, frame: tl.tuple) -> tl.tensor:
    return (x.to(tl.float32) - frame[0][None, :]) * frame[1][None, :]


@triton.jit
def half_squares(x: tl.tensor) -> tl.tensor:
    return 0.5 * tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)


@triton.jit
def _tree_places(centroids: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Each group is halved along its main direction, so that neighbours in the order are alike."""
    C: tl.constexpr = centroids.shape[0]
    gram = tl.dot(centroids, tl.trans(centroids)) / (tl.max(half_squares(centroids), 0) + 1e-30)
    places = tl.arange(0, C)
    for level in range(LEVELS - 1):  # the order within a pair hardly matters
        size = C >> level
        groups = places // size
        together = groups[:, None] == groups[None, :]
        along = (places % size == 0).to(tl.float32)
        for _ in range(POWER_ITERATIONS):
            along -= tl.sum(tl.where(together, along[None, :], 0.0), 1) / size
            along = tl.sum(tl.where(together, gram * along[None, :], 0.0), 1)
        is_tied = (along[None, :] == along[:, None]) & (places[None, :] < places[:, None])
        is_before = together & ((along[None, :] < along[:, None]) | is_tied)
        places = groups * size + tl.sum(is_before.to(tl.int32), 1)
    return places


@triton.jit
def _find_centroids(
    Out: tl.tensor, Sample: tl.tensor, frame: tl.tuple, LEVELS: tl.constexpr
) -> None:
    """One step of k-means from the first sampled tokens. More steps gain nothing."""
    C: tl.constexpr = 1 << LEVELS
    D: tl.constexpr = frame[0].shape[0]
    offsets = tl.arange(0, C)[:, None] * D + tl.arange(0, D)[None, :]
    seeds = operand(framed(tl.load(Sample + offsets), frame), tl.bfloat16)
    halves = half_squares(seeds)[None, :]
    sums, counts = tl.zeros([C, D], tl.float32), tl.zeros([C], tl.float32)
    for first in range(0, TOKENS, C):
        x = operand(framed(tl.load(Sample + first * D + offsets), frame), tl.bfloat16)
        nearness = tl.dot(x, tl.trans(seeds)) - halves
        is_nearest = (nearness == tl.max(nearness, 1)[:, None]).to(tl.float32)
        sums = tl.dot(tl.trans(is_nearest.to(x.dtype)), x, sums)
        counts += tl.sum(is_nearest, 0)
    centroids = operand(sums / tl.maximum(counts, 1.0)[:, None], tl.bfloat16)
    places = _tree_places(centroids, LEVELS)
    tl.store(Out + places[:, None] * D + tl.arange(0, D)[None, :], centroids)


@triton.jit
def _find_rare_directions(
    Out: tl.tensor, Sample: tl.tensor, frame: tl.tuple, D: tl.constexpr
) -> None:
    """A power of 1 - covariance / trace, which damps every direction that many tokens use."""
    W: tl.constexpr = frame[0].shape[0]
    rows, columns = tl.arange(0, W)[:, None], tl.arange(0, W)[None, :]
    common = tl.zeros([W, W], tl.float32)
    for first in range(0, TOKENS, CHUNK):
        x = tl.load(Sample + (first + tl.arange(0, CHUNK)[:, None]) * D + columns)
        x = x.to(tl.float32) - frame[0][None, :]
        # At one length, so that a few loud tokens do not make their direction common.
        x = operand(x * tl.rsqrt(half_squares(x) + 1e-30)[:, None], tl.bfloat16)
        common = tl.dot(tl.trans(x), x, common)
    common /= tl.sum(tl.where(rows == columns, common, 0.0)) + 1e-30
    for _ in range(SQUARINGS):  # of 1 - common
        common = 2 * common - tl.dot(operand(common, tl.float16), operand(common, tl.float16))
    rare = (tl.where(rows == columns, 1.0, 0.0) - common) / frame[1][None, :]
    tl.store(Out + rows * D + columns, rare)


@triton.jit
def describe_sample(
    Probes: tl.tensor,  # [B * H, 2 sides, 2, C, D], zeroed: the centroids, and the rare directions
    Samples: tl.tensor,
    Moments: tl.tensor,
    LEVELS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Both are for multiplying with framed tokens."""
    C: tl.constexpr = 1 << LEVELS
    slot = tl.program_id(0).to(tl.int64)
    Out, Sample = Probes + (2 * slot + tl.program_id(1)) * (C * D), Samples + slot * (TOKENS * D)
    if tl.program_id(1) == 0:
        _find_centroids(Out, Sample, frame_of(Moments, slot, D, D), LEVELS)
    else:
        _find_rare_directions(Out, Sample, frame_of(Moments, slot, D if D < C else C, D), D)
