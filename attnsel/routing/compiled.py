"""What Dynamo traces in the place of an attention call. All of it is traceable."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.compat import checkpoint, state
from attnsel.compat.intercept import unchecked
from attnsel.core.call import Options
from attnsel.masks.segments import Segments
from attnsel.planning.normalise import cast_like_autocast
from attnsel.routing import counters, custom_op, in_graph
from attnsel.routing.intercept import count_traced_call
from attnsel.routing.route import Route

route_of_no_layer: Route | None = None
"""Under `attnsel run`, it takes the compiled calls that have neither a layer nor a backend."""


def arguments_of(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> tuple[list[Any], Options]:
    """SDPA's, as its four tensors and the rest."""
    return [query, key, value, attn_mask], Options(*args, **kwargs)


def can_take(tensors: list[Any]) -> bool:
    """The ops have no rule for a transform or a tensor subclass, and are not for export."""
    tensors = [x for x in tensors if x is not None]
    if [x for x in tensors if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_nested]:
        return False
    return not (state.is_transforming() or state.is_in_dual_level() or state.is_exporting())


def _note_graph(route: Route) -> None:
    route.record.ran_in_graph = True


def attend(
    route: Route | None,
    backend: str,
    tensors: list[Any],
    options: Options,
    segments: Segments | None = None,
) -> torch.Tensor:
    """Run the call on `route`, or else on `backend`."""
    count_traced_call()
    route = route_of_no_layer if route is None and not backend else route
    device, layer_id = tensors[0].device, None if route is None else route.layer_id
    dtype, late_cast = state.autocast_dtype(device.type), None
    if dtype is not None and route is not None:
        wide = any(x.dtype == torch.float32 for x in tensors[:3])
        # Asked only where it matters, since each answer is compiled apart.
        if wide and route.may_compute_in_float32:
            dtype, late_cast = None, dtype
    tensors = [None if x is None else cast_like_autocast(x, dtype) for x in tensors]
    is_in_parts = segments is not None or options.window is not None or options.ring
    if (
        # A plan in the graph cannot be replayed by a recompute, so training takes the op.
        (torch.is_grad_enabled() or checkpoint.IS_POSSIBLE)
        or (is_in_parts or options.dropout_p or late_cast is not None or device.type == "meta")
        or (route is not None and (route.observer is not None or not route.graph_policy))
    ):
        return custom_op.attend(tensors, options, layer_id, backend, segments, late_cast)
    counts, label = None, ""
    if route is not None:
        counters.start_counting_on(str(device))
        counts, label = route.counters[str(device)], route.graph_policy
        unchecked(_note_graph, route)
    fields = (
        options.is_causal,
        options.scale,
        options.enable_gqa,
        options.exact,
        options.max_error,
    )
    return in_graph.attend(tensors, layer_id, counts, label, backend, *fields)  # type: ignore[no-any-return]
