"""One attention layer's state while it is routed."""

from __future__ import annotations

import copy
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnsel.core.errors import UsageError
from attnsel.dispatch.caller import Caller
from attnsel.planning.policy import Policy
from attnsel.routing.switch import Switch

FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_routes: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()


class Route(Caller):
    is_routed_from_the_start = False

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(name, module)
        self.set_policy(None)
        self.expects_calls = False
        """A forward without an SDPA call is worth reporting."""
        self.is_innermost = True
        self.is_fused = isinstance(module, FUSED_LAYERS)
        self.has_compiled_parts = False
        """It reaches SDPA through a function that the user compiled."""
        self.switch: Switch | None = None
        """How its library was switched over to SDPA."""
        number = secrets.randbits(62)
        _routes[number] = self
        # Compiled code names its layer with a tensor. A constant would compile each layer anew.
        with torch.inference_mode(False):
            self.layer_id = torch.tensor([number], device="cpu")

    def set_policy(self, policy: Policy | None) -> None:
        """The policy is None once removed, while a checkpoint has yet to recompute this layer."""
        self.policy = policy
        # Compiled code looks at these two alone, so that most switches compile nothing.
        self.starts_with_torch = policy is None or policy.starts_with_torch
        self.may_compute_in_float32 = policy is not None and (
            "fp32" in policy.names or policy.on_nonfinite is not None
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Route:
        module: Any = self.module()
        clone = Route(memo.get(id(module), module), self.name)
        clone.set_policy(self.policy)
        clone.expects_calls, clone.is_innermost = self.expects_calls, self.is_innermost
        clone.has_compiled_parts = self.has_compiled_parts
        clone.switch = copy.deepcopy(self.switch, memo)
        return clone

    def after_recompute(self, action: Callable[[], None]) -> None:
        """Act now, or once the checkpoints that have yet to rerun this layer are gone."""
        checkpoint = next(iter(self.awaited), None)
        if checkpoint is None:
            action()
        else:
            weakref.finalize(checkpoint, self.after_recompute, action).atexit = False


def route_of_id(layer_id: torch.Tensor) -> Route:
    route = _routes.get(int(layer_id))
    if route is None:
        raise UsageError(
            "attnsel: this graph belongs to a layer whose backend is gone. "
            "Call attnsel.reset_backend(model) before exporting a model."
        )
    return route
