"""attnsel.attention: one call, with no model."""

from __future__ import annotations

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnsel.compat import intercept
from attnsel.core.errors import UsageError
from attnsel.core.request import Request
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.policy import BackendChoice, requested_policy
from attnsel.dispatch.run import attend
from attnsel.masks.types import Dense
from attnsel.routing import custom_op
from attnsel.routing.intercept import count_traced_call, this_thread
from attnsel.routing.mode import is_inside_layer


def _number(name: str, value: Any) -> float:
    """As in SDPA, a tensor of one element stands for its present value."""
    is_constant = not isinstance(value, torch.Tensor) or (
        value.numel() == 1 and not value.requires_grad
    )
    if not is_constant or not hasattr(value, "__float__"):
        raise UsageError(
            f"{name} is {value!r}; pass a number. Fold a learned scale into the query."
        )
    return float(value)


def _mask_of(attn_mask: object, query: torch.Tensor) -> Dense | None:
    if isinstance(attn_mask, CausalBias):  # it holds no values of its own
        rows, columns = attn_mask.seq_len_q, attn_mask.seq_len_kv
        diagonal = columns - rows if attn_mask.variant == CausalVariant.LOWER_RIGHT else 0
        return Dense(query.new_ones(rows, columns, dtype=torch.bool).tril(diagonal))
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise UsageError(f"attn_mask is a {type(attn_mask).__name__}; pass a tensor or None.")
    return None if attn_mask is None else Dense(attn_mask)


def _run_eagerly(
    backend: BackendChoice,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{name} is a {type(tensor).__name__}; pass a tensor.")
    if type(dropout_p) is not float:
        dropout_p = _number("dropout_p", dropout_p)
    if scale is not None and type(scale) is not float:
        scale = _number("scale", scale)
    mask = _mask_of(attn_mask, query)
    request = Request(query, key, value, mask, dropout_p, bool(is_causal), scale, bool(enable_gqa))
    this_thread.calls += 1
    return attend(request, NO_LAYER, requested_policy(backend)).out


_run_uncompiled = torch.compiler.disable(_run_eagerly)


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
        return F.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    if not torch.compiler.is_dynamo_compiling():
        run = _run_uncompiled if intercept.is_compiling_frames() else _run_eagerly
        return run(backend, *arguments, scale, enable_gqa)
    choices: Any = backend if isinstance(backend, (list, tuple)) else [backend]
    names = ",".join([each.name if isinstance(each, enum.Enum) else each for each in choices])
    if custom_op.can_take(*arguments) and not isinstance(scale, torch.Tensor):
        return custom_op.attend(None, names, *arguments, scale, enable_gqa)
    if names in ("auto", "fast", "sdpa"):
        count_traced_call()
        return F.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    return _run_uncompiled(backend, *arguments, scale, enable_gqa)  # type: ignore[no-any-return]
