"""The way in for a call that is made to attnsel and not to SDPA, in eager or in compiled code."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnsel.compat import intercept
from attnsel.core.call import Call, Options
from attnsel.core.errors import UsageError
from attnsel.core.sparse import options_in
from attnsel.dispatch.caller import NO_LAYER, Caller
from attnsel.dispatch.context import context_of
from attnsel.dispatch.run import attend
from attnsel.masks.segments import Segments
from attnsel.planning.policy import BackendChoice, requested_policy, with_max_error
from attnsel.routing import compiled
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


def _mask_of(attn_mask: object, query: torch.Tensor) -> torch.Tensor | None:
    if isinstance(attn_mask, CausalBias):  # it holds no values of its own
        rows, columns = attn_mask.seq_len_q, attn_mask.seq_len_kv
        diagonal = columns - rows if attn_mask.variant == CausalVariant.LOWER_RIGHT else 0
        return query.new_ones(rows, columns, dtype=torch.bool).tril(diagonal)
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise UsageError(f"attn_mask is a {type(attn_mask).__name__}; pass a tensor or None.")
    return attn_mask


def _run_eagerly(
    backend: BackendChoice | None, tensors: list[Any], options: Options, segments: Segments | None
) -> Output:
    query, key, value, attn_mask = tensors
    require_tensors(query=query, key=key, value=value)
    dropout_p, is_causal, scale, enable_gqa, *others = options
    if type(dropout_p) is not float:
        dropout_p = _number("dropout_p", dropout_p)
    if scale is not None and type(scale) is not float:
        scale = _number("scale", scale)
    options = Options(dropout_p, bool(is_causal), scale, bool(enable_gqa), *others)  # type: ignore[arg-type]
    call = Call(query, key, value, _mask_of(attn_mask, query), segments)
    route = current_route() if backend in (None, "auto") else None
    if route is None and backend is None and not intercept.is_interception_suspended():
        route = route_of_no_layer() if route_of_no_layer else None
    this_thread.calls += 1
    policy = (
        with_max_error(route.policy, options.max_error)
        if route
        else requested_policy("auto" if backend is None else backend, max_error=options.max_error)
    )
    caller = route or NO_LAYER
    if route is None and (sparse := options_in(backend)) and sparse.progress:
        caller = Caller()
        caller.own_progress = sparse.progress
    result = attend(context_of(call, options, caller, policy), call, options)
    return result.out, result.lse


_run_uncompiled = torch.compiler.disable(_run_eagerly)


def call(
    backend: BackendChoice | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    segments: Segments | None = None,
    **fields: Any,
) -> Output:
    """In a routed layer, "auto" and None mean its backend. Elsewhere None means `attnsel run`'s.

    `fields` are those of `Options`.
    """
    tensors, options = [query, key, value, attn_mask], Options(**fields)
    # Compiled code can pass only names to its op.
    if not torch.compiler.is_dynamo_compiling() or options_in(backend) is not None:
        is_compiling = torch.compiler.is_dynamo_compiling() or intercept.is_compiling_frames()
        run = _run_uncompiled if is_compiling else _run_eagerly
        return run(backend, tensors, options, segments)
    choices: Any = backend if isinstance(backend, (list, tuple)) else [backend or ""]
    names = ",".join([each.name if isinstance(each, enum.Enum) else each for each in choices])
    route = current_route() if names in ("", "auto") else None
    needs_eager = options.return_lse or isinstance(options.scale, torch.Tensor)
    if compiled.can_take(tensors) and not needs_eager:
        return compiled.attend(route, names, tensors, options, segments), None
    extras = (options.return_lse, options.exact, options.window, options.ring, segments is not None)
    if not any(extras) and names in ("", "auto", "fast", "sdpa"):
        count_traced_call()
        sdpa: Any = F.scaled_dot_product_attention
        flags = {"scale": options.scale, "enable_gqa": options.enable_gqa}
        return sdpa(*tensors, options.dropout_p, options.is_causal, **flags), None
    return _run_uncompiled(backend, tensors, options, segments)  # type: ignore[no-any-return]
