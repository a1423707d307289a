"""Attention as one op that torch.compile does not look into.

The backend is chosen when the op runs. Masks can then be read, calls are counted, and a change
of backend needs no recompile.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnsel.adapters.probe import autocast_dtype
from attnsel.core import torch_private
from attnsel.core.inputs import Arguments, leading_shape
from attnsel.dispatch.run import cast_like_autocast, result_dtype
from attnsel.routing.kept_graph import KeptGraph, with_strides
from attnsel.routing.route import Route, route_of_token, run_unrouted

_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, Tensor? token, str backend, bool[] needs_gradient, "
    "ScalarType? autocast=None) -> (Tensor, Tensor)"
)
_BACKWARD_SCHEMA = (
    "(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor output, "
    "Tensor ticket, bool[] needs_gradient) -> Tensor[]"
)
# A graph lives as long as its ticket, a tensor that the compiler saves for the backward.
_graphs: dict[int, KeptGraph] = {}
_ticket_numbers = itertools.count()
unowned_calls: Callable[[Arguments], torch.Tensor] | None = None
"""Under `attnsel run`, it takes the compiled calls that have neither a layer nor a backend."""


def _empty_output(args: Sequence[Any], device: torch.device | str) -> torch.Tensor:
    arguments, autocast = Arguments(*args[:8]), args[11] if len(args) > 11 else None
    query, key, value = arguments[:3]
    shape = [*leading_shape(arguments), query.shape[-2], value.shape[-1]]
    dtype = autocast or result_dtype(query.dtype, key.dtype, value.dtype)
    if len(shape) == query.dim() == 4 and query.stride(1) < query.stride(2):
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def _fresh(
    tensor: torch.Tensor, strides: Sequence[int], others: Sequence[torch.Tensor | None]
) -> torch.Tensor:
    """An op's result has the strides that it promised, and memory of its own."""
    storages = {x.untyped_storage().data_ptr() for x in others if x is not None}
    if tensor.storage_offset() or tensor.untyped_storage().data_ptr() in storages:
        tensor = tensor.clone()
    return with_strides(tensor, strides)


def _run(token: torch.Tensor | None, backend: str, arguments: Arguments) -> torch.Tensor:
    if token is not None:
        return route_of_token(token).run(arguments, compiled=True)
    if backend or unowned_calls is None:
        return run_unrouted(backend, arguments, compiled=True)
    return unowned_calls(arguments)


def _attend(*args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    arguments, (token, backend, needs_gradient, *autocast) = Arguments(*args[:8]), args[8:]
    strides = _empty_output(args, "meta").stride()

    def run(*tensors: Any) -> torch.Tensor:
        call = Arguments._make((*tensors, *arguments[4:]))
        with torch_private.autocasting(call.query.device.type, *autocast):
            return _fresh(_run(token, backend, call), strides, tensors)

    ticket = torch.tensor([next(_ticket_numbers)], device="cpu")
    with torch_private.not_catching_sdpa(), torch_private.without_autocast():
        if not any(needs_gradient):
            return run(*arguments[:4]), ticket
        graph = KeptGraph()
        output = graph.record(run, arguments[:4], needs_gradient)
    _graphs[int(ticket)] = graph
    weakref.finalize(ticket.untyped_storage(), _graphs.pop, int(ticket))
    return output, ticket


def _attend_shapes(*args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    ticket = torch.empty(1, dtype=torch.int64, device="cpu")
    return _empty_output(args, args[0].device), ticket


def _backward(gradient: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    owners, (ticket, needs_gradient) = args[:5], args[5:]
    with torch_private.not_catching_sdpa(), torch_private.without_autocast():
        gradients = _graphs[int(ticket)].gradients(gradient, owners)
    results: list[torch.Tensor] = []
    for tensor, found in zip(itertools.compress(owners, needs_gradient), gradients, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()
        found = torch.zeros_like(tensor) if found is None else found
        results.append(_fresh(found, strides, [gradient, *owners, *results]))
    return results


def _backward_shapes(gradient: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensor) for tensor in itertools.compress(args[:4], args[6])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.needs_gradient = inputs[10]
    ctx.save_for_backward(*inputs[:4], *output)


def _differentiate(ctx: Any, gradient: torch.Tensor, _: object) -> tuple[torch.Tensor | None, ...]:
    op = torch.ops.attnsel.attend_backward
    found = iter(op(gradient, *ctx.saved_tensors, ctx.needs_gradient))
    return *(next(found) if needed else None for needed in ctx.needs_gradient), *[None] * (
        len(ctx.needs_input_grad) - 4
    )


def _define(name: str, schema: str, run: Any, shapes: Any, *tags: torch.Tag) -> None:
    # The ops do host work on every call, which a CUDA graph would not replay.
    unsafe = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define(name, schema, tags=[*tags, *unsafe, torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", torch.compiler.disable(run))
    torch.library.register_fake(name, shapes)


_define("attnsel::attend", _SCHEMA, _attend, _attend_shapes)
_define(
    "attnsel::attend_randomly", _SCHEMA, _attend, _attend_shapes, torch.Tag.nondeterministic_seeded
)
_define("attnsel::attend_backward", _BACKWARD_SCHEMA, _backward, _backward_shapes)
torch.library.register_autograd("attnsel::attend", _differentiate, setup_context=_save)
torch.library.register_autograd("attnsel::attend_randomly", _differentiate, setup_context=_save)


def attend(
    route: Route | None,
    backend: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Run the call on `route`, or else on `backend`. Traceable."""
    dtype, late_cast = autocast_dtype(query.device.type), None
    if dtype is not None and route is not None:
        wide = any(x.dtype == torch.float32 for x in (query, key, value))
        # Asked only where it matters, since each answer is compiled apart.
        if wide and route.may_compute_in_float32:
            dtype, late_cast = None, dtype
    tensors = [
        None if x is None else cast_like_autocast(x, dtype) for x in (query, key, value, attn_mask)
    ]
    token = None if route is None else route.token
    needs = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in tensors]
    op = torch.ops.attnsel.attend_randomly if dropout_p else torch.ops.attnsel.attend
    output: torch.Tensor = op(
        *tensors, dropout_p, is_causal, scale, enable_gqa, token, backend, needs, late_cast
    )[0]
    return output


def attend_unowned(*args: Any, **kwargs: Any) -> torch.Tensor:
    return attend(None, "", *args, **kwargs)
