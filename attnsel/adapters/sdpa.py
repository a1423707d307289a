"""torch's own choice of kernel, kept from building a large score matrix."""

from __future__ import annotations

import torch

from attnsel.adapters import chunks, cudnn_plans
from attnsel.core import masks, torch_private
from attnsel.core.backend import Backend, Kernel, multiples_of_8
from attnsel.core.call import Call
from attnsel.core.fitting import run_fitted
from attnsel.core.inputs import Arguments, Inputs, is_aligned
from attnsel.core.limits import Limits
from attnsel.core.platform import Platform, capability


def _sdpa(inputs: Inputs) -> torch.Tensor:
    output: torch.Tensor = torch_private.SDPA(
        *inputs[:6], scale=inputs.scale, enable_gqa=inputs.grouped
    )
    return output


def _call(inputs: Inputs) -> torch.Tensor:
    trains = inputs.query.is_cuda and inputs.needs_gradient and torch_private.is_plain(inputs.query)
    if trains and torch_private.sdpa_uses_cudnn(*inputs[:6], enable_gqa=inputs.grouped):
        return cudnn_plans.run_apart(_sdpa, inputs)
    return _sdpa(inputs)


def _falls_to_math(inputs: Inputs) -> bool:
    """False where the user has left math alone on, as second derivatives need."""
    query, switches = inputs.query, torch_private.sdpa_switches()
    has_fused = switches[0] if query.is_cpu else query.is_cuda and any(switches)
    if not has_fused or not torch_private.is_plain(query):
        return False
    return torch_private.sdpa_uses_math(*inputs[:6], enable_gqa=inputs.grouped)


def needs_no_help(arguments: Arguments) -> bool:
    query, key, value, mask = arguments[:4]
    if mask is not None or query.is_nested or not query.dtype == key.dtype == value.dtype:
        return False
    if not (query.is_cpu or query.is_cuda) or not torch_private.is_plain(query):
        return False
    if torch_private.sdpa_uses_math(*arguments[:6], enable_gqa=arguments.enable_gqa):
        return False
    return query.is_cpu or all(map(is_aligned, arguments[:3]))


def _call_or_chunk(inputs: Inputs) -> torch.Tensor:
    return chunks.run(inputs) if _falls_to_math(inputs) else _call(inputs)


# Equal heads and head dims, in aligned memory, as every fused kernel wants them.
_REGULAR = Kernel(_call_or_chunk, "torch", multiples_of_8(2**31), grouped_kv=False)


def run(inputs: Inputs) -> torch.Tensor:
    query, key, _, mask = inputs[:4]
    if mask is not None and mask.dtype != torch.bool:
        # The GPU kernels read a bias only in the query's dtype.
        wide = query.is_cpu and mask.dtype == torch.float32 and query.element_size() == 2
        inputs = inputs if wide else inputs._replace(mask=masks.additive(mask, query.dtype))
    if query.is_cuda and query.shape[3] % 8 == 0 and not all(map(is_aligned, inputs[:3])):
        # torch would pass these to cuDNN, which reads them wrongly and raises nothing.
        copies = (x.clone(memory_format=torch.contiguous_format) for x in inputs[:3])
        inputs = inputs.with_tensors(*copies)
    batch, heads, queries, _ = query.shape
    is_large = batch * heads * queries * key.shape[2] > chunks.SCORES_AT_ONCE
    return run_fitted(_REGULAR, inputs) if is_large and _falls_to_math(inputs) else _call(inputs)


def _load(platform: Platform, call: Call) -> Kernel:
    prefers_cudnn = capability(platform)[0] in (9, 10)
    on_cpu = platform.accelerator == "cpu"
    return Kernel(run, "torch", zeroes_empty_rows=on_cpu, plans_lengths=prefers_cudnn)


BACKEND = Backend(
    "sdpa",
    "PyTorch SDPA",
    lambda platform, call: Limits(),
    _load,
    aliases=("native", "torch", "pytorch", "sdp"),
)
