"""Giving a kernel the heads, head dim and alignment that it takes."""

from __future__ import annotations

import bisect

import torch
import torch.nn.functional as F

from attnsel.core.backend import Kernel
from attnsel.core.inputs import Inputs, is_aligned


def _aligned(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    if tensor.shape[3] != head_dim:
        tensor = F.pad(tensor, (0, head_dim - tensor.shape[3]))
    if is_aligned(tensor) and 0 not in tensor.stride():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def run_fitted(kernel: Kernel, inputs: Inputs) -> torch.Tensor:
    query, key, value = inputs[:3]
    if inputs.grouped and not kernel.grouped_kv:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if not kernel.head_dims:
        return kernel.run(inputs.with_tensors(query, key, value))
    value_dim = value.shape[3]
    head_dim = kernel.head_dims[
        bisect.bisect_left(kernel.head_dims, max(query.shape[3], value_dim))
    ]
    output = kernel.run(inputs.with_tensors(*(_aligned(x, head_dim) for x in (query, key, value))))
    return output if head_dim == value_dim else output[..., :value_dim]
