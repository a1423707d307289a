"""comfy-kitchen's `int8_attention`, which ComfyUI installs."""

from __future__ import annotations

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.core.backend import Backend, Kernel, Requirement
from attnsel.core.call import Call, Result, forward_only
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform
from attnsel.core.spec import HALF, CallSpec
from attnsel.masks import convert

_PACKAGE = Requirement("comfy-kitchen", "comfy_kitchen", "int8_attention")
_LIMITS = Limits(
    devices=("cuda", "rocm"),
    min_capability=(7, 5),
    dtypes=(*HALF, "float32"),
    max_head_dim=256,
    dropout=False,
)


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    module = import_real(_PACKAGE.module)
    if not module.int8_attention_is_available(spec.device):
        raise RuntimeError("comfy-kitchen's extension has not loaded for this GPU.")

    def run(spec: CallSpec, call: Call) -> Result:
        mask, query = call.mask, call.query
        if spec.causal:
            rows = torch.arange(query.shape[2], device=query.device)
            mask = convert.with_causal(mask, rows, call.key)
        with torch.cuda.device(query.get_device()):
            scale = spec.softmax_scale
            return Result(module.int8_attention(*call.tensors, scale=scale, attn_mask=mask))

    return Kernel(forward_only(run), _PACKAGE.source(platform), (64, 128, 256), tags=("kitchen",))


BACKEND = Backend(
    "kitchen",
    "comfy-kitchen INT8",
    lambda platform, spec: _LIMITS,
    _load,
    exact=False,
    usual_error=lambda platform: 0.016,
    requirements=(_PACKAGE,),
    traceable=False,
)
