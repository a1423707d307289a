"""The way in for a call that is made to attnsel and not to SDPA, in eager or in compiled code."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnsel.compat import intercept
from attnsel.core.errors import UsageError
from attnsel.core.request import Request
from attnsel.core.sparse import options_in
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.run import attend
from attnsel.masks.types import Dense
from attnsel.planning.policy import BackendChoice, requested_policy
from attnsel.routing import custom_op
from attnsel.routing.intercept import count_traced_call, this_thread
from attnsel.routing.mode import current_route
from attnsel.routing.route import Route

Output = tuple[torch.Tensor, Any]
"""The output, and the log-sum-exp or None."""
route_of_no_layer: Callable[[], Route] | None = None
"""Under `attnsel run`, it takes the eager calls that have neither a layer nor a backend."""


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{name} is a {type(tensor).__name__}; pass a tensor.")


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
    backend: BackendChoice | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    **extras: Any,
) -> Output:
    require_tensors(query=query, key=key, value=value)
    if type(dropout_p) is not float:
        dropout_p = _number("dropout_p", dropout_p)
    if scale is not None and type(scale) is not float:
        scale = _number("scale", scale)
    options = (dropout_p, bool(is_causal), scale, bool(enable_gqa))
    request = Request(query, key, value, _mask_of(attn_mask, query), *options, **extras)
    route = current_route() if backend in (None, "auto") else None
    if route is None and backend is None and not intercept.is_interception_suspended():
        route = route_of_no_layer() if route_of_no_layer else None
    this_thread.calls += 1
    if route is None:
        result = attend(request, NO_LAYER, requested_policy("auto" if backend is None else backend))
    else:
        result = attend(request, route, route.policy)
    return result.out, result.lse


_run_uncompiled = torch.compiler.disable(_run_eagerly)


def call(
    backend: BackendChoice | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    **extras: Any,
) -> Output:
    """In a routed layer, "auto" and None mean its backend. Elsewhere None means `attnsel run`'s.

    `extras` are the fields of a Request that SDPA has no argument for.
    """
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    # Compiled code can pass only names to its op.
    if not torch.compiler.is_dynamo_compiling() or options_in(backend) is not None:
        is_compiling = torch.compiler.is_dynamo_compiling() or intercept.is_compiling_frames()
        run = _run_uncompiled if is_compiling else _run_eagerly
        return run(backend, *arguments, scale, enable_gqa, return_lse=return_lse, **extras)
    choices: Any = backend if isinstance(backend, (list, tuple)) else [backend or ""]
    names = ",".join([each.name if isinstance(each, enum.Enum) else each for each in choices])
    route = current_route() if names in ("", "auto") else None
    if custom_op.can_take(*arguments) and not (return_lse or isinstance(scale, torch.Tensor)):
        return custom_op.attend(route, names, *arguments, scale, enable_gqa, **extras), None
    is_plain = not (return_lse or any(extras.values()))
    if is_plain and names in ("", "auto", "fast", "sdpa"):
        count_traced_call()
        return F.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa), None
    return _run_uncompiled(backend, *arguments, scale, enable_gqa, return_lse=return_lse, **extras)  # type: ignore[no-any-return]
