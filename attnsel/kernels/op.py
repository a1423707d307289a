"""INT8 attention as the custom op `torch.ops.attnsel.int8_attention`."""

from __future__ import annotations

from typing import cast

import torch

from attnsel.kernels.forward.variants import KernelKey, empty_output, verified_variant
from attnsel.kernels.scheme import ValueFormat


def require_valid(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    is_causal: bool,
) -> None:
    """The kernels read raw memory, so nothing that is malformed may reach them."""
    valid = (
        query.dim() == key.dim() == 4
        and key.shape == value.shape
        and query.shape[::3] == key.shape[::3]
        and query.numel() * key.numel() > 0
        and query.shape[1] % key.shape[1] == 0
        and query.shape[3] % 8 == 0
        and query.shape[3] <= 256
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device
    )
    if valid and keep is not None:
        shapes = ((1, key.shape[2]), (key.shape[0], key.shape[2]))
        valid = keep.shape in shapes and keep.dtype == torch.bool and keep.device == key.device
        valid = valid and not is_causal
    if not valid:
        seen = [(*x.shape, x.dtype, x.device) for x in (query, key, value, keep) if x is not None]
        raise ValueError(f"int8_attention cannot take {seen}; attnsel.attention adapts them.")


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    is_causal: bool,
    scale: float,
    values: str,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention over [B, H, S, D]. `keep` is a bool [B or 1, Sk] of the keys to attend to."""
    require_valid(query, key, value, keep, is_causal)
    formats = cast("ValueFormat", values)  # an op's schema has no literals
    forms = (is_causal, keep is not None, lse is not None)
    kernel_key = KernelKey(query.device, query.dtype, query.shape[3], formats, *forms)
    variant, failures = verified_variant(kernel_key)
    if variant is None:
        raise RuntimeError(f"attnsel: no INT8 kernel works here: {'; '.join(failures)}.")
    if not query.is_cuda or query.get_device() == torch.cuda.current_device():
        return variant(query, key, value, keep, is_causal, scale, lse)
    with torch.cuda.device(query.device):
        return variant(query, key, value, keep, is_causal, scale, lse)


int8_attention = torch.library.custom_op(
    "attnsel::int8_attention",
    attend,
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor? keep, bool is_causal, float scale, "
    "str values) -> Tensor",
)


@int8_attention.register_fake
def _int8_attention_shape(query: torch.Tensor, *_: object) -> torch.Tensor:
    return empty_output(query)
