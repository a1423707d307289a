"""attnsel.attention: one call, with no model."""

from __future__ import annotations

import enum
from typing import Any

import torch

from attnsel.core import torch_private
from attnsel.core.inputs import Arguments
from attnsel.dispatch.policy import BackendChoice
from attnsel.routing.catchers import LayerMode, excuse_layer, is_inside_layer
from attnsel.routing.opaque_op import attend
from attnsel.routing.route import run_unrouted


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: BackendChoice = "auto",
) -> torch.Tensor:
    """torch's scaled_dot_product_attention, on `backend`. ATTNSEL_BACKEND replaces `backend`.

    Inside a layer that `set_backend` has reached, "auto" stands for that layer's backend.
    """
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if backend == "auto" and is_inside_layer():
        output: torch.Tensor = torch.nn.functional.scaled_dot_product_attention(
            *arguments, scale=scale, enable_gqa=enable_gqa
        )
        return output
    if torch.compiler.is_compiling() or torch_private.has_mode(LayerMode):
        choices: Any = backend if isinstance(backend, (list, tuple)) else [backend]
        names = ",".join([each.name if isinstance(each, enum.Enum) else each for each in choices])
        return attend(None, names, *arguments, scale, enable_gqa)
    excuse_layer()
    with torch_private.not_catching_sdpa():
        return run_unrouted(backend, Arguments(*arguments, scale, enable_gqa))
