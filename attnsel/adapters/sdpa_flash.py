"""The copy of FlashAttention 2 inside torch; on a CPU, torch's CPU flash kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attnsel.core import torch_private
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs, Packed
from attnsel.core.limits import Fault, Limits
from attnsel.core.platform import Platform, capability


def _run(inputs: Inputs) -> torch.Tensor:
    query, key, value, _, dropout_p, is_causal, scale = inputs
    op = torch_private.cpu_flash_attention if query.is_cpu else torch_private.flash_attention
    output: torch.Tensor = op(query, key, value, dropout_p, is_causal, scale=scale)[0]
    return output


def _run_packed(packed: Packed) -> torch.Tensor:
    op = torch_private.packed_flash_attention
    output: torch.Tensor = op(*packed[:8], False, False, scale=packed.scale)[0]
    return output


def limits(platform: Platform, call: Call) -> Limits:
    """The same on a CPU as on a GPU, so that a CPU run predicts a GPU run."""
    little_shared_memory = capability(platform) in ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))
    return Limits(
        devices=("cuda", "rocm", "cpu"),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=192 if little_shared_memory and call.training and call.dropout else 256,
        dense_mask=False,
        dropout=platform.accelerator != "cpu",
    )


# Backward lacks a kernel for 200 to 224 on GeForce cards, so those are padded to 256.
HEAD_DIMS = (*multiples_of_8(192), 256)


def is_built_in(platform: Platform) -> bool:
    return platform.torch_flash or not platform.gpus


def _other_faults(platform: Platform, call: Call) -> Iterator[Fault]:
    if not is_built_in(platform):
        reason = f"torch {platform.torch} for {platform.os} was built without FlashAttention."
        yield "package", reason, "Use cudnn, or install flash-attn and use flash."


def load(platform: Platform, call: Call) -> Kernel:
    if platform.accelerator == "cuda":
        return Kernel(_run, "torch", HEAD_DIMS, uneven_causal=False, run_packed=_run_packed)
    return Kernel(_run, "torch", HEAD_DIMS, grouped_kv=False, uneven_causal=False)


BACKEND = Backend(
    "sdpa_flash",
    "PyTorch FlashAttention",
    limits,
    load,
    aliases=("_native_flash",),
    other_faults=_other_faults,
)
