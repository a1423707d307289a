"""Attention as one custom op that torch.compile does not look into.

The plan is found when the op runs. Masks can then be read, calls are counted, and a change of
backend needs no recompile.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from attnsel.adapters.transforms.gradients import no_second_derivatives
from attnsel.compat import checkpoint, intercept, state
from attnsel.core.errors import UsageError
from attnsel.core.request import Request, Segments, Window
from attnsel.dispatch import run
from attnsel.dispatch.caller import NO_LAYER
from attnsel.masks.types import Dense
from attnsel.planning.describe import result_dtype
from attnsel.planning.normalise import cast_like_autocast, leading_shape
from attnsel.planning.policy import requested_policy
from attnsel.routing.intercept import count_traced_call, this_thread
from attnsel.routing.route import Route, route_of_id
from attnsel.routing.saved_graph import SavedGraph, with_strides

_TENSORS = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask"
_SCHEMA = (
    f"({_TENSORS}, Tensor? layer_id, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, *, int[]? window, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, str backend, bool[] needs_gradient, bool grad_enabled, "
    "bool exact, str ring, bool ring_is_uneven, ScalarType? autocast) -> (Tensor, Tensor)"
)
_BACKWARD_SCHEMA = (
    f"(Tensor gradient, {_TENSORS}, Tensor out, Tensor handle, bool[] needs_gradient) -> Tensor[]"
)
# A graph lives as long as its handle, a tensor that the compiler saves for the backward.
_graphs: weakref.WeakValueDictionary[int, SavedGraph] = weakref.WeakValueDictionary()
_handles = itertools.count()
# A hook that offloads saved tensors keeps only a copy of the handle. Then the node holds the graph.
_held: weakref.WeakKeyDictionary[object, dict[int, SavedGraph]] = weakref.WeakKeyDictionary()
route_of_no_layer: Callable[[], Route] | None = None
"""Under `attnsel run`, it takes the compiled calls that have neither a layer nor a backend."""


def _empty_out(
    request: Request, autocast: torch.dtype | None, device: torch.device | str
) -> torch.Tensor:
    query, key, value = request.tensors
    shape = [*leading_shape(request), query.shape[-2], value.shape[-1]]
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


def _dispatch(
    request: Request, layer_id: torch.Tensor | None, backend: str, grad_enabled: bool
) -> torch.Tensor:
    this_thread.calls += 1
    if layer_id is not None:
        route = route_of_id(layer_id)
    elif backend or route_of_no_layer is None:
        return run.attend(request, NO_LAYER, requested_policy(backend or "auto"), grad_enabled).out
    else:
        route = route_of_no_layer()
    return run.attend(request, route, route.policy, grad_enabled).out


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("attnsel is looking for hooks"):
            return False
    except RuntimeError:
        return True


def _handle_for(graph: SavedGraph) -> torch.Tensor:
    number = next(_handles)
    handle, _graphs[number] = torch.tensor([number], device="cpu"), graph
    weakref.finalize(handle.untyped_storage(), lambda graph: None, graph)
    if _has_saved_tensor_hooks():
        around = checkpoint.enclosing()
        # A checkpoint's hooks drop the handle on purpose, and its recompute makes another.
        if around and not any(c.kind == "non-reentrant" and not c.recomputing for c in around):
            graph.holder = _held.setdefault(around[0].identity, {})
            graph.holder[number] = graph
    return handle


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    layer_id: torch.Tensor | None,
    *segments: Any,
    backend: str,
    needs_gradient: list[bool],
    grad_enabled: bool,
    autocast: torch.dtype | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    def forward(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any
    ) -> torch.Tensor:
        request = Request(query, key, value, None if mask is None else Dense(mask), **options)
        request.segments = None if segments[0] is None else Segments(*segments)
        with torch.autocast(query.device.type, autocast) if autocast else contextlib.nullcontext():
            out = _dispatch(request, layer_id, backend, grad_enabled)
        return _fresh(out, strides, (query, key, value, mask))

    with state.without_dispatch_modes():
        strides = _empty_out(Request(query, key, value, **options), autocast, "meta").stride()
    tensors = (query, key, value, attn_mask)
    with state.without_autocast():
        if not any(needs_gradient):
            return forward(*tensors), torch.tensor([-1], device="cpu")
        graph = SavedGraph()
        return graph.record(forward, tensors, needs_gradient), _handle_for(graph)


def _attend_shapes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    request = Request(query, key, value, enable_gqa=options["enable_gqa"])
    handle = torch.empty(1, dtype=torch.int64, device="cpu")
    return _empty_out(request, options["autocast"], query.device), handle


def _backward(gradient: torch.Tensor, *saved: Any) -> list[torch.Tensor]:
    *owners, handle, needs_gradient = saved
    graph = _graphs.get(int(handle))
    if graph is None:
        raise UsageError(
            "attnsel: compiled attention cannot be offloaded inside a non-reentrant checkpoint. "
            "Put the saved-tensor hooks around the checkpoint instead."
        )
    if not checkpoint.keeps_graph():
        graph.holder.pop(int(handle), None)
    with intercept.not_intercepting(), state.without_autocast(), torch.no_grad():
        gradients = graph.gradients(gradient, owners)
    results: list[torch.Tensor] = []
    for tensor, found in zip(itertools.compress(owners, needs_gradient), gradients, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()
        found = torch.zeros_like(tensor) if found is None else found
        results.append(_fresh(found, strides, [gradient, *owners, *results]))
    return results


def _backward_shapes(gradient: torch.Tensor, *saved: Any) -> list[torch.Tensor]:
    *owners, _, needs_gradient = saved
    return [torch.empty_like(tensor) for tensor in itertools.compress(owners, needs_gradient)]


def _save(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any
) -> None:
    ctx.needs_gradient = keyword_only_inputs["needs_gradient"]
    ctx.save_for_backward(*inputs[:4], *output)


def _differentiate(ctx: Any, gradient: torch.Tensor, _: object) -> tuple[torch.Tensor | None, ...]:
    op = torch.ops.attnsel.attend_backward
    found = iter(op(gradient, *ctx.saved_tensors, ctx.needs_gradient))
    return *(next(found) if needed else None for needed in ctx.needs_gradient), *[None] * 5


def _differentiate_again(*_: object) -> NoReturn:
    raise no_second_derivatives("attnsel", "compiled attention has no second derivatives.")


def _define(name: str, schema: str, function: Any, shapes: Any, *tags: torch.Tag) -> None:
    # The ops do host work on every call, which a CUDA graph would not replay.
    unsafe = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define(name, schema, tags=[*tags, *unsafe, torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", torch.compiler.disable(function))
    torch.library.register_fake(name, shapes)


_define("attnsel::attend", _SCHEMA, _attend, _attend_shapes)
_define(
    "attnsel::attend_randomly", _SCHEMA, _attend, _attend_shapes, torch.Tag.nondeterministic_seeded
)
_define("attnsel::attend_backward", _BACKWARD_SCHEMA, _backward, _backward_shapes)
torch.library.register_autograd("attnsel::attend", _differentiate, setup_context=_save)
torch.library.register_autograd("attnsel::attend_randomly", _differentiate, setup_context=_save)
torch.library.register_autograd("attnsel::attend_backward", _differentiate_again)


def can_take(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: object,
    **__: object,
) -> bool:
    """The op has no rule for a transform or a tensor subclass, and is not for export. Traceable."""
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    if [x for x in tensors if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_nested]:
        return False
    return not (state.is_transforming() or state.is_in_dual_level() or state.is_exporting())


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
    segments: Segments | None = None,
    window: Window | None = None,
    exact: bool = False,
    ring: str = "",
    ring_is_uneven: bool = False,
) -> torch.Tensor:
    """Run the call on `route`, or else on `backend`. Traceable."""
    count_traced_call()
    dtype, late_cast = state.autocast_dtype(query.device.type), None
    if dtype is not None and route is not None:
        wide = any(x.dtype == torch.float32 for x in (query, key, value))
        # Asked only where it matters, since each answer is compiled apart.
        if wide and route.may_compute_in_float32:
            dtype, late_cast = None, dtype
    tensors = [
        None if x is None else cast_like_autocast(x, dtype) for x in (query, key, value, attn_mask)
    ]
    grad_enabled = torch.is_grad_enabled()
    op = torch.ops.attnsel.attend_randomly if dropout_p else torch.ops.attnsel.attend
    out: torch.Tensor = op(
        *tensors,
        None if route is None else route.layer_id,
        *((None, None, 0, 0) if segments is None else segments),
        window=window,
        exact=exact,
        ring=ring,
        ring_is_uneven=ring_is_uneven,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        backend=backend,
        needs_gradient=[x is not None and x.requires_grad and grad_enabled for x in tensors],
        grad_enabled=grad_enabled,
        autocast=late_cast,
    )[0]
    return out
