"""The sizes that the sparse kernels and their torch reference agree on."""

from __future__ import annotations

from typing import NamedTuple

SAMPLED_TOKENS = 1024  # of each head's queries or keys, to find its centroids
GOLDEN_STEP = 40503  # in 65536ths of the length. No video's grid repeats at this step.
LEAST_GAIN = 0.1  # so that a channel which the other side hardly uses still counts
POWER_ITERATIONS = 3
SQUARINGS = 8  # a direction is rare if it has less than about 2**-8 of the variance
SAMPLED_SCORES = 8192  # to find the score above which a share of them lie
VOTERS = 16  # the queries that rank the tiles for their block
SAMPLE_ROWS = 256  # of each head, to choose its density
DENSITIES = 16  # that a head tries, in equal ratios up to 1
LOWEST_DENSITY = 0.04
ALWAYS = 2**31 - 1  # the worth of a tile that is never skipped


class Shape(NamedTuple):
    block_rows: int
    tile_keys: int
    outliers: int
    """Queries that see every key, and keys that every query sees."""

    @property
    def dense_blocks(self) -> int:
        return -(-self.outliers // self.block_rows)

    @property
    def dense_tiles(self) -> int:
        return -(-self.outliers // self.tile_keys)


def centroid_count(dim: int) -> int:
    return 64 if dim == 256 else 128  # what a GeForce card's shared memory holds
