"""torch's own choice of kernel, kept from its known faults and from a large score matrix.

The choice is asked for once, when the plan is made, and that kernel is then called directly.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.adapters import cudnn, efficient, known_faults, sdpa_flash, sdpa_math
from attnsel.adapters.transforms import split
from attnsel.compat import ops
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call, Options, Passes, Result
from attnsel.core.errors import UnsupportedError
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import TRANSFORM, CallSpec


def run_untouched(call: Call, options: Options) -> Result:
    """torch's public SDPA, on a call in any form."""
    out: torch.Tensor = ops.SDPA(
        *call.tensors, call.mask, options.dropout_p, options.is_causal,
        scale=options.scale, enable_gqa=options.enable_gqa,
    )  # fmt: skip
    return Result(out)


def _bind_public(spec: CallSpec) -> Passes:
    options = Options(spec.dropout, spec.causal, spec.scale, spec.grouped)
    return Passes(lambda call: sdpa_math.with_lse(run_untouched(call, options).out, call, spec))


_PUBLIC = Kernel(_bind_public, "torch", aligned=False, second_derivatives="raises")


def _as_torch_runs_it(choice: str, platform: Platform, spec: CallSpec) -> Kernel:
    """torch has found that the kernel takes these heads and head dims."""
    if platform.accelerator == "cpu":
        return replace(sdpa_flash.cpu_kernel(), head_dims=(), aligned=False, grouped_kv=True)
    if platform.accelerator != "cuda":
        return replace(_PUBLIC, tags=(choice,))
    if choice == "flash":
        return sdpa_flash.load(platform, spec)
    load = cudnn.load if choice == "cudnn" else efficient.load
    return replace(load(platform, spec), head_dims=())


def _first_fused(platform: Platform, spec: CallSpec) -> Kernel | None:
    """A kernel that is switched on, and takes the call once its heads and memory are fitted."""
    if platform.accelerator == "cpu":
        fits = spec.enabled.flash and not spec.dropout and not spec.mask_gradient
        return replace(sdpa_flash.cpu_kernel(), detail="flash") if fits else None
    unmasked = [] if spec.mask else [sdpa_flash.BACKEND]
    for backend in (*unmasked, efficient.BACKEND) if platform.accelerator == "cuda" else ():
        if getattr(spec.enabled, backend.switch) and not backend.rejections(platform, spec):
            return replace(backend.load(platform, spec), detail=backend.switch)
    return None


def _load_own_choice(platform: Platform, spec: CallSpec) -> Kernel:
    choice = ops.torch_choice(spec, masked=spec.mask is not None)
    is_large = spec.scores > split.SCORES_AT_ONCE  # a symbol, which guards only if it is asked
    if choice == "unknown":
        has_fused = platform.accelerator in ("cuda", "xpu", "cpu")
        return sdpa_math.in_chunks(_PUBLIC) if not has_fused and is_large else _PUBLIC
    if choice not in ("math", "none") and not known_faults.refusals(choice, platform, spec):
        return replace(_as_torch_runs_it(choice, platform, spec), detail=choice)
    math, on = replace(sdpa_math.kernel(), detail="math"), spec.enabled
    # With math alone switched on, the user has asked for the whole matrix.
    if choice == "math" and not (is_large and (on.flash or on.efficient or on.cudnn)):
        return math
    return _first_fused(platform, spec) or sdpa_math.in_chunks(math)


def _is_exposed_to_cudnn(spec: CallSpec) -> bool:
    """Under a transform, torch's SDPA would run cuDNN's backward with none of our workarounds."""
    if spec.opaque != TRANSFORM or not spec.training:
        return False
    # vmap hides a mask's gradient from torch too.
    as_torch_sees_it = spec._replace(mask=spec.mask and spec.mask._replace(gradient=False))
    return ops.torch_choice(as_torch_sees_it, masked=spec.mask is not None) == "cudnn"


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    if _is_exposed_to_cudnn(spec):
        fused = None if spec.mask else _first_fused(platform, spec)
        return fused or replace(sdpa_math.kernel(), detail="math")
    if spec.opaque:
        kernel = sdpa_math.kernel() if spec.reshaped else _PUBLIC
        return replace(kernel, detail=f"its own choice, for {spec.opaque}", wide_bias=True)
    try:
        return _load_own_choice(platform, spec)
    except UnsupportedError:  # this torch lacks the kernel's private op
        return _PUBLIC


BACKEND = Backend(
    "sdpa",
    "PyTorch SDPA",
    lambda platform, spec: Limits(),
    _load,
    returns_lse=True,
    composite=True,
    competes="off NVIDIA GPUs",  # on those, its kernels compete one by one
)
