"""What the kernels do on a tile at a mask's edge, or with a bias on its keys.

A kernel's mask is one of three tensors. Bools [B or 1, 1, 1, Sk] are the keys to keep, and the
quantiser drops the others. Int32 [B, 1, Sq, EDGES] are each row's runs of keys, as their starts
and stops. Float32 [B, 1, 1, Sk] is a bias.
"""

import torch
import triton
import triton.language as tl

from attnsel.core.spec import RUNS_IN_A_ROW
from attnsel.kernels import scheme
from attnsel.kernels.numerics import FLOAT_BIAS

EDGES = tl.constexpr(2 * RUNS_IN_A_ROW)
LOG2_E = tl.constexpr(scheme.LOG2_E)
FAINTEST = tl.constexpr(-1e30)  # a logit that has no weight beside any other, and makes no NaN
# Biased logits count in this many log2 units, up to a distance at which no format has a weight.
_STEP, _FARTHEST = tl.constexpr(2.0**-13), tl.constexpr(40.0)


def kept_keys(mask: torch.Tensor | None) -> torch.Tensor | None:
    return mask if mask is not None and mask.dtype == torch.bool else None


def is_tiled(mask: torch.Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool


@triton.jit
def own_part(
    Mask: tl.tensor, batch: tl.tensor, query_length: tl.tensor, key_length: tl.tensor
) -> tl.tensor:
    """One sample's edges, or its bias."""
    size = query_length * EDGES if Mask.dtype.element_ty == tl.int32 else key_length
    return Mask + batch.to(tl.int64) * size


@triton.jit
def sees(Rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`Rows` point to their edges, and broadcast with `keys`."""
    seen = (tl.load(Rows) <= keys) & (keys < tl.load(Rows + 1))
    for edge in tl.static_range(2, EDGES, 2):
        seen |= (tl.load(Rows + edge) <= keys) & (keys < tl.load(Rows + edge + 1))
    return seen


@triton.jit
def _bits(Rows: tl.tensor, first: tl.tensor) -> tl.tensor:
    """For each row, whether it sees each of the 32 keys from `first`."""
    bits = 0
    for edge in tl.static_range(EDGES):
        place = tl.maximum(tl.load(Rows + edge) - first, 0)
        bits ^= tl.where(place < 32, -1 << (place & 31), 0)
    return bits


@triton.jit
def sees_in_tile(Rows: tl.tensor, first: tl.tensor, places: tl.tensor) -> tl.tuple:
    """As `sees`, in fewer instructions, for the [1, N] `places` of a tile that starts at `first`.

    Also each row's log2 weight for the tile, which is faint if it sees none of it.
    """
    any_bits = _bits(Rows, first)
    bits = any_bits[:, None]
    for word in tl.static_range(1, places.shape[1] // 32):
        more = _bits(Rows, first + 32 * word)
        bits, any_bits = tl.where(places // 32 == word, more[:, None], bits), any_bits | more
    return bits & 1 << (places & 31) != 0, tl.where(any_bits != 0, 0.0, FAINTEST)


@triton.jit
def log2_bias(Bias: tl.tensor, keys: tl.tensor, key_length: tl.tensor) -> tl.tensor:
    bias = tl.load(Bias + keys, keys < key_length, other=float("-inf"))
    is_huge = (bias < FAINTEST) & (bias > float("-inf"))
    return tl.where(is_huge, FAINTEST, bias) * LOG2_E


@triton.jit
def with_bias(neg_logits: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """A tile's logits as integers again: their distances from each row's best, after FLOAT_BIAS.

    Also their new scale, and that best logit.
    """
    logits = tl.fma(neg_logits, -scale[:, None], bias)
    best = tl.max(logits, 1)
    distances = tl.fma(tl.minimum(best[:, None] - logits, _FARTHEST), 1.0 / _STEP, FLOAT_BIAS)
    return distances.to(tl.int32, bitcast=True), 0.0 * scale + _STEP, best
