"""The number formats that the quantiser, the kernels and the torch reference agree on."""

from __future__ import annotations

from dataclasses import dataclass

LOG2_E = 1.4426950408889634

# Q and K are rotated in groups of this many channels, which spreads out an outlier channel.
ROTATION_WIDTH = 64
# A fixed sign for each channel, so that a constant vector does not rotate into one spike.
ROTATION_SIGNS = 0x5A3C_96E1_74D2_0BC7

# With rounding, these norms keep |q.k| below 2**18, so that the integer softmax
# can hold the distance between any two scores in 11 bits.
QUERY_NORM_LIMIT = 576.0
KEY_NORM_LIMIT = 440.0


@dataclass(frozen=True)
class Scheme:
    """How one kernel wants its operands."""

    fp8: bool
    """P and V are e4m3; otherwise float16."""
    keys_per_tile: int
    fp16_accumulation: bool = False
    """Each tile's P.V is summed in float16, which GeForce cards do twice as fast."""
    integer_softmax: bool = False

    @property
    def weight_peak(self) -> float:
        """The value of P at each tile's best key."""
        if not self.fp8:
            return 1.0
        return 16.0 if self.fp16_accumulation else 448.0

    @property
    def value_peak(self) -> float:
        """The bound on |V|. With float16 accumulation, 64 keys of peak P and V fit in float16."""
        if not self.fp8:
            return 512.0
        return 56.0 if self.fp16_accumulation else 448.0


def padded_head_dim(head_dim: int) -> int:
    return max(ROTATION_WIDTH, 1 << (head_dim - 1).bit_length())
