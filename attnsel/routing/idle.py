"""Reporting a layer that ran without calling SDPA, and so on no backend of ours."""

from __future__ import annotations

import torch

from attnsel.compat import intercept
from attnsel.core.respelling import respelled
from attnsel.dispatch.record import IDLE, Record, not_routed_message
from attnsel.routing.intercept import count_traced_call
from attnsel.routing.mode import LayerMode
from attnsel.routing.route import Route

_FIX = "Switch it to its SDPA implementation (for nn.MultiheadAttention, pass need_weights=False)."


@torch.compiler.assume_constant_result
def _warn_while_tracing(class_name: str) -> None:
    """The layers of a class share their compiled code, which holds no layer's name."""
    Record().warn_once(not_routed_message(class_name, IDLE, _FIX))


def note_idle_pass(route: Route, class_name: str) -> None:
    """Traceable."""
    count_traced_call()  # so that the layers around it say nothing more
    # Another mode, such as diffusers' skip of the scores, may have taken the call.
    has_other_mode = intercept.function_modes() > intercept.has_mode(LayerMode)
    if not route.expects_calls or route.policy is None or has_other_mode:
        return
    if torch.compiler.is_dynamo_compiling():
        route.record.idle_when_compiled = True
        _warn_while_tracing(class_name)
    elif not (route.record.left_to_torch_when_compiled or route.record.ran_in_graph):
        # Such calls pass through no Python of ours.
        route.record.note_not_routed(route.name, IDLE, respelled(_FIX, route.respelling), count=1)


intercept.never_compile(note_idle_pass.__code__)
