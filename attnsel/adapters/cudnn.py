"""SDPA's cuDNN kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from attnsel.adapters import cudnn_plans
from attnsel.core import masks, torch_private
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import HALF, Call
from attnsel.core.inputs import Inputs
from attnsel.core.limits import Fault, Limits
from attnsel.core.platform import Platform, capability

_HIDDEN = -65504.0  # what torch gives cuDNN, some versions of which turn -inf into NaN


def _call(inputs: Inputs) -> torch.Tensor:
    query, key, value, mask, dropout_p, is_causal, scale = inputs
    bias = None if mask is None else masks.additive(mask, query.dtype, _HIDDEN)
    if key.shape[2] == 1:  # cuDNN needs two keys, so add a hidden one
        key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
        bias, is_causal = F.pad(query.new_zeros(1, 1, 1, 1), (0, 1), value=_HIDDEN), False
    if bias is not None:
        bias = bias.expand(query.shape[0], -1, query.shape[2], -1)
    output: torch.Tensor = torch_private.cudnn_attention(
        query, key, value, bias, inputs.needs_gradient, dropout_p, is_causal, scale=scale
    )[0]
    return output


def _run(inputs: Inputs) -> torch.Tensor:
    return cudnn_plans.run_apart(_call, inputs)


def _limits(platform: Platform, call: Call) -> Limits:
    wide = capability(platform)[0] in (9, 10) and (platform.cudnn or (0, 0)) > (9, 22)
    return Limits(
        devices=("cuda",),
        min_capability=(8, 0),
        dtypes=HALF,
        max_head_dim=256 if wide and not call.training else 128,
        mask_gradient=False,
        dropout=not (9, 11) <= (platform.cudnn or (0, 0)) <= (9, 13),
    )


def _other_faults(platform: Platform, call: Call) -> Iterator[Fault]:
    if platform.accelerator == "cuda" and (platform.cudnn or (0, 0)) < (9, 0):
        found = "no cuDNN" if platform.cudnn is None else "cuDNN {}.{}".format(*platform.cudnn)
        yield "package", f"torch has {found}; cudnn needs cuDNN 9.", "Upgrade torch."
    if call.dropout * 16 % 1:
        reason = f"dropout_p is {call.dropout:g}; cuDNN would round it to a multiple of 1/16."
        yield "dropout", reason, "Use such a multiple, or flash."
    if call.deterministic and call.training:
        reason = "deterministic algorithms are on; cuDNN's backward is not deterministic."
        yield "training", reason, "Use efficient, or turn deterministic algorithms off."


BACKEND = Backend(
    "cudnn",
    "cuDNN",
    _limits,
    lambda platform, call: Kernel(_run, "torch", multiples_of_8(256), plans_lengths=True),
    aliases=("_native_cudnn", "sdpa_cudnn", "cudnn_attention"),
    other_faults=_other_faults,
)
