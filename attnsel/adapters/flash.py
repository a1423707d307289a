"""FlashAttention 2: the flash-attn package, else the copy inside torch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from attnsel.adapters import sdpa_flash
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs, Packed
from attnsel.core.limits import Fault
from attnsel.core.platform import Platform, package

_PACKAGE = Requirement("flash-attn", "flash_attn", "flash_attn_func")


def _other_faults(platform: Platform, call: Call) -> Iterator[Fault]:
    if not sdpa_flash.is_built_in(platform):
        for subject, reason, fix in _PACKAGE.faults(platform):
            yield subject, f"this torch was built without FlashAttention, and {reason}", fix


def _load(platform: Platform, call: Call) -> Kernel:
    found = package(platform, _PACKAGE.distribution)
    if found is None or not platform.gpus:
        return sdpa_flash.load(platform, call)
    if found.error is not None:
        source = f"torch, since flash-attn {found.version} does not load: {found.error}"
        return replace(sdpa_flash.load(platform, call), source=source)
    module = importlib.import_module(_PACKAGE.module)

    def run(inputs: Inputs) -> torch.Tensor:
        output: torch.Tensor = module.flash_attn_func(
            *inputs.sequence_major(),
            dropout_p=inputs.dropout_p,
            softmax_scale=inputs.scale,
            causal=inputs.is_causal,
            deterministic=call.deterministic,
        )
        return output.transpose(1, 2)

    def run_packed(packed: Packed) -> torch.Tensor:
        output: torch.Tensor = module.flash_attn_varlen_func(
            *packed[:3],
            **packed.lengths(),
            dropout_p=packed.dropout_p,
            softmax_scale=packed.scale,
            deterministic=call.deterministic,
        )
        return output

    source = f"flash-attn {found.version}"
    return Kernel(run, source, sdpa_flash.HEAD_DIMS, uneven_causal=False, run_packed=run_packed)


BACKEND = Backend(
    "flash",
    "FlashAttention 2",
    sdpa_flash.limits,
    _load,
    aliases=("flash_attn", "flash2", "fa2", "flash_attention", "flash_attention_2", "flash_varlen"),
    requirements=(_PACKAGE,),
    other_faults=_other_faults,
)
