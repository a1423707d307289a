"""Converting a log-sum-exp between the natural one and the kernels' own.

Theirs is in log2 units, of the logits with K centred, and of weights that peak above one.
"""

import math

import torch
import triton
import triton.language as tl

from attnsel.kernels.forward.quantise import Operands, wide_strides
from attnsel.kernels.numerics import STRIDE_UNIT
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import LOG2_E

_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["heads", "group", "length", "q_batch", "q_head", "q_row"])
def _convert(
    Out: tl.tensor,
    Lse: tl.tensor,
    KAffine: tl.tensor,
    gain: tl.float32,
    scale: tl.float32,  # of each query's product with K's mean
    offset: tl.float32,
    Q: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    length: tl.int32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(length, _ROWS)
    batch_head = (tl.program_id(0) // blocks).to(tl.int64)
    rows, channels = tl.program_id(0) % blocks * _ROWS + tl.arange(0, _ROWS), tl.arange(0, D)
    starts = batch_head // heads * q_batch + batch_head % heads * q_head + rows * q_row
    is_there = (rows < length)[:, None] & (channels < HEAD_DIM)[None, :]
    query = tl.load(Q + (starts * STRIDE_UNIT)[:, None] + channels[None, :], is_there, other=0.0)
    mean = tl.load(KAffine + (batch_head // group * 2 + 1) * D + channels)
    shift = tl.sum(query.to(tl.float32) * mean[None, :], 1) * scale + offset
    places = batch_head * length + rows
    tl.store(Out + places, tl.load(Lse + places, rows < length) * gain + shift, rows < length)


def _launch(
    program: Recorder, out: torch.Tensor, lse: torch.Tensor, operands: Operands, *terms: float
) -> None:
    batch, heads, length, head_dim = operands.query.shape
    program.launch(
        _convert, (batch * heads * -(-length // _ROWS.value),),
        out, lse, operands.key_affine, *terms, operands.query,
        heads, heads // operands.kv_heads, length, *wide_strides(operands.query),
        HEAD_DIM=head_dim, D=operands.key.shape[1],
    )  # fmt: skip


def make_natural(program: Recorder, lse: torch.Tensor, operands: Operands, peak: float) -> None:
    """In place."""
    _launch(program, lse, lse, operands, 1 / LOG2_E, operands.log2_scale / LOG2_E, -math.log(peak))


def for_backward(program: Recorder, natural: torch.Tensor, operands: Operands) -> torch.Tensor:
    own = program.empty(torch.float32, *natural.shape)
    _launch(program, own, natural, operands, LOG2_E, -operands.log2_scale, 0.0)
    return own
