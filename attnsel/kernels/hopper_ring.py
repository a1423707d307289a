"""What the Hopper kernels share to stream tiles through a ring of buffers in shared memory."""

from typing import Any

import torch
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


@builtin
def _tma_add(target: Any, place: Any, source: Any, _semantic: Any = None) -> None:
    place = _semantic._convert_to_ir_values(place, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, target.handle, place, source.handle)


# The second of each pair is for Triton 3.6.
tma_add = getattr(tma, "async_atomic_add", None) or _tma_add
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Make none that stays unused, since Triton would give its memory to other data.

    When another process preempts the kernel, the barrier's state then overwrites that data.
    """
    made = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(made.index(stage), count=ARRIVALS)
    return made


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wrapped = stage + 1 == STAGES
    return gl.where(wrapped, 0, stage + 1), phase ^ wrapped.to(gl.int32)


def descriptor(tensor: torch.Tensor, rows: int) -> TensorDescriptor:
    """For loading a contiguous vector or matrix so many rows at a time."""
    swizzle = min(128, tensor.shape[1] * tensor.element_size()) if tensor.dim() == 2 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.element_size(), rank=tensor.dim())
    return TensorDescriptor.from_tensor(tensor, [rows, *tensor.shape[1:]], layout)
