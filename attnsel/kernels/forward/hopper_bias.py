"""A bias on the keys, in the form that the Hopper kernel's integer softmax adds in pairs."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.forward.hopper_items import N
from attnsel.kernels.masking import FAINTEST, log2_bias
from attnsel.kernels.program import Recorder

WIDTH = tl.constexpr(N.value + 2)  # of a tile's line, which ends in a float32
# A byte of an e4m3 weight, which is an eighth of a log2 unit, counts this much in float16.
BYTE = tl.constexpr(2.0**-16)


@triton.jit(do_not_specialize=["key_length"])
def _from_tops(Lines: tl.tensor, Bias: tl.tensor, key_length: tl.int32) -> None:
    places, tiles = tl.arange(0, N), tl.cdiv(key_length, N)
    Bias += (tl.program_id(0) // tiles).to(tl.int64) * key_length
    bias = log2_bias(Bias, tl.program_id(0) % tiles * N + places, key_length)
    top = tl.maximum(tl.max(bias, 0), 2 * FAINTEST)
    Lines += tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(Lines + places, (bias - top) * (8 * BYTE))
    tl.store((Lines + N).to(tl.pointer_type(tl.float32)), top)


def by_tiles(program: Recorder, bias: torch.Tensor) -> torch.Tensor:
    """Float16 [B, tiles, WIDTH]: each key's bias less its tile's largest, and then that one."""
    batch, tiles = len(bias), -(-bias.shape[3] // N.value)
    lines = program.empty(torch.float16, batch, tiles, WIDTH.value)
    program.launch(_from_tops, (batch * tiles,), lines, bias, bias.shape[3])
    return lines
