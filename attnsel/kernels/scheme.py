"""The number formats that the quantiser, the kernels and the torch reference agree on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

LOG2_E = 1.4426950408889634

# Q and K are rotated in groups of this many channels, which spreads out an outlier channel.
ROTATION_WIDTH = 64
# A fixed sign for each channel, so that a constant vector does not rotate into one spike.
ROTATION_SIGNS = 0x5A3C_96E1_74D2_0BC7

# With rounding, these norms keep |q.k| below 2**18, so that the integer softmax
# can hold the distance between any two scores in 11 bits.
QUERY_NORM_LIMIT = 576.0
KEY_NORM_LIMIT = 440.0

# Balancing multiplies a channel of q, and divides that of k, by a power of two up to this one.
MAX_BALANCE_EXPONENT = 8
SAMPLED_QUERIES = 512  # of each K/V head's queries, for their channels' sizes
# Rounding moves a logit by about this much, times scale * |q| * |k| / sqrt(head dim).
LOGIT_NOISE = 0.01

BACKWARD_TILE = 64  # queries, and keys
BACKWARD_TURN = 32  # queries at a time in the portable backward, whose registers hold no more
# In float16, dS and K count their integers in this unit, so that their product cannot overflow.
HALF_UNIT = 2.0**-7

ValueFormat = Literal["float16", "e4m3", "int8"]
USUAL_ERROR: dict[ValueFormat, float] = {"float16": 0.012, "int8": 0.016, "e4m3": 0.04}


@dataclass(frozen=True)
class Scheme:
    """How one kernel wants its operands. Q and K are always INT8."""

    values: ValueFormat
    """The format of P and V."""
    keys_per_tile: int
    fp16_accumulation: bool = False
    """Each tile's P.V is summed in float16, which GeForce cards do twice as fast."""
    integer_softmax: bool = False

    @property
    def weight_peak(self) -> float:
        """The value of P at each tile's best key. Rounding may add 1%, which a byte must hold."""
        e4m3_peak = 16.0 if self.fp16_accumulation else 448.0
        return {"float16": 1.0, "e4m3": e4m3_peak, "int8": 252.0}[self.values]

    @property
    def value_peak(self) -> float:
        """The bound on |V|. With float16 accumulation, a tile of peak P and V fits in float16."""
        if self.values == "int8":
            return 126.5  # the shift is rounded too
        if self.values == "float16":
            return 32768 / self.keys_per_tile
        return 3584 / self.keys_per_tile if self.fp16_accumulation else 448.0


def padded_head_dim(head_dim: int) -> int:
    return max(ROTATION_WIDTH, 1 << (head_dim - 1).bit_length())


def key_sample_stride(key_length: int) -> int:
    """K's mean is taken over 512 to 1023 keys. Softmax ignores the shift, so near will do."""
    return max(1, key_length // 512)


def noise_per_norms(scale: float, dim: int) -> float:
    """The noise in a logit, over |q| * |k|."""
    return LOGIT_NOISE * max(abs(scale), 1e-30) / math.sqrt(dim)


def noise_limit(max_error: float) -> float:
    """The noise in a head's logits above which it is sure to miss the budget.

    Small noise passes straight into the output. Large noise shows only in the rows with near ties.
    """
    return max(3 * max_error, (max_error / 0.12) * (max_error / 0.12))
