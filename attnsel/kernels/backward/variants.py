"""The variants of the backward that may follow each variant of the forward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnsel.kernels.backward import portable
from attnsel.kernels.backward.saved import Saved
from attnsel.kernels.forward.quantise import quantise
from attnsel.kernels.forward.variants import HOPPER, Variant
from attnsel.kernels.lse import for_backward
from attnsel.kernels.masking import is_tiled, kept_keys
from attnsel.kernels.program import Recorder


class BackwardVariant(NamedTuple):
    name: str
    after: Variant
    differentiate: Callable[[Recorder, Saved, torch.Tensor, bool, float], list[torch.Tensor]]

    def backward(
        self, program: Recorder, *tensors: Any, causal: bool, scale: float
    ) -> list[torch.Tensor]:
        """The launcher, of the forward's inputs and outputs and then the output's gradient."""
        query, key, value, mask, output, lse, gradient = tensors
        operands = quantise(program, query, key, value, kept_keys(mask), scale, self.after.formats)
        lse = for_backward(program, lse, operands)
        saved = Saved(operands, value, mask if is_tiled(mask) else None, output, lse)
        return self.differentiate(program, saved, gradient, causal, scale)


def _on_hopper(*arguments: Any) -> list[torch.Tensor]:
    from attnsel.kernels.backward import hopper  # Gluon is missing from older Tritons

    return hopper.backward(*arguments)


def variants_after(forward: Variant, deterministic: bool) -> list[BackwardVariant]:
    """Fastest first. The Hopper backward sums dQ with atomics, in an order that varies."""
    if forward.name == HOPPER and not deterministic:
        return [BackwardVariant("Hopper backward", forward, _on_hopper)]
    if forward.formats.values != "int8":  # the portable dP needs the forward's V in INT8
        return []
    general = functools.partial(
        portable.backward, formats=forward.formats, deterministic=deterministic
    )
    names = {True: "portable backward, float16 sums", False: "portable backward"}
    return [
        BackwardVariant(name, forward, functools.partial(general, fp16_accumulation=is_narrow))
        for is_narrow, name in names.items()
        if not is_narrow or "GeForce" in forward.gpu.name
    ]
