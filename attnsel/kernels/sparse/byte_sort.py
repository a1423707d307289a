"""A stable counting sort of each head's tokens by one byte. torch's sort takes a dozen launches."""

import triton
import triton.language as tl

from attnsel.kernels.numerics import bound

CHUNK = tl.constexpr(1024)  # tokens for each row of the histograms
BINS = tl.constexpr(256)
_STEP = tl.constexpr(64)


@triton.jit
def _first_places(Histograms: tl.tensor, chunk: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """For each byte, the place of this chunk's first token that has it."""
    total, before = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, bound(chunks), 8):
        index = first + tl.arange(0, 8)[:, None]
        counts = tl.load(Histograms + index * BINS + tl.arange(0, BINS)[None, :], index < chunks, 0)
        total += tl.sum(counts, 0)
        before += tl.sum(tl.where(index < chunk, counts, 0), 0)
    return tl.cumsum(total, 0) - total + before


@triton.jit(do_not_specialize=["query_length", "key_length"])
def place_tokens(
    QueryOrder: tl.tensor,  # [B * H, Sq]
    KeyOrder: tl.tensor,
    Bytes: tl.tensor,  # [B * H, 2 sides, chunks, CHUNK], with 255 beyond a side's length
    Histograms: tl.tensor,  # [B * H, 2 sides, chunks, BINS]
    query_length: tl.int32,
    key_length: tl.int32,
) -> None:
    slot, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    length = tl.where(slot % 2 == 0, query_length, key_length)
    Order = (QueryOrder if slot % 2 == 0 else KeyOrder) + slot // 2 * length
    free = _first_places(Histograms + slot * chunks * BINS, chunk, chunks)
    index = tl.arange(0, _STEP)
    for first in range(bound(chunk * CHUNK), bound(tl.minimum((chunk + 1) * CHUNK, length)), _STEP):
        rows = first + index
        found = tl.load(Bytes + slot * chunks * CHUNK + rows).to(tl.int32)
        is_ahead = (found[:, None] == found[None, :]) & (index[None, :] < index[:, None])
        places = tl.gather(free, found, 0) + tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(Order + places, rows, rows < length)
        free += tl.histogram(found, BINS)
