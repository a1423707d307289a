"""One attention layer's state while it is routed."""

from __future__ import annotations

import copy
import secrets
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from attnsel.adapters import registry
from attnsel.core.errors import UsageError
from attnsel.core.names import AUTOMATIC
from attnsel.dispatch.caller import Caller
from attnsel.dispatch.record import Record
from attnsel.planning.policy import Policy
from attnsel.routing import counters
from attnsel.routing.switch import Switch

FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_routes: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()
GRAPH_POLICIES: dict[str, Policy] = {}
"""By `label_in_graph`."""


def label_in_graph(policy: Policy | None) -> str:
    """What compiled code guards on. Empty where no plan can go into a graph."""
    if policy is None or policy.on_nonfinite is not None or policy.sparse is not None:
        return ""
    first = policy.names[0]
    if first not in AUTOMATIC and registry.backend_named(first).fingerprint:
        return ""
    GRAPH_POLICIES[repr(policy)] = policy
    return repr(policy)


class Wrapper(Protocol):
    """A library's function that is wrapped while layers that can use it are routed."""

    def serve(self, layer: nn.Module) -> None: ...
    def release(self, layer: nn.Module) -> None: ...


class Setting(NamedTuple):
    """What `set_backend` gives a layer, and what `use_backend` restores."""

    name: str
    policy: Policy | None
    record: Record
    own_progress: Callable[[], float] | None
    chooses_in_place: bool


class Route(Caller):
    is_routed_from_the_start = chooses_in_place = False
    wrapper: Wrapper | None = None
    is_left_to_program = False
    """ComfyUI runs a kernel of its own here, as the checkpoint asks."""
    is_paused = False
    """It has no policy for now, and will get its own back."""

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
        self.counters = counters.counters_of(module)
        number = secrets.randbits(62)
        _routes[number] = self
        # Compiled code names its layer with a tensor. A constant would compile each layer anew.
        with torch.inference_mode(False):
            self.layer_id = torch.tensor([number], device="cpu")

    def set_policy(self, policy: Policy | None) -> None:
        """The policy is None once removed, while a checkpoint has yet to recompute this layer."""
        self.policy = policy
        # Compiled code looks at these alone, so that a switch in training compiles nothing.
        self.graph_policy = label_in_graph(policy)
        self.starts_with_torch = policy is None or policy.starts_with_torch
        self.may_compute_in_float32 = policy is not None and (
            "fp32" in policy.names or policy.on_nonfinite is not None
        )

    @property
    def setting(self) -> Setting:
        return Setting(
            self.name, self.policy, self.record, self.own_progress, self.chooses_in_place
        )

    def settle(self, setting: Setting) -> None:
        self.updated_record()
        self.name, policy, self.record, self.own_progress, self.chooses_in_place = setting
        self.set_policy(policy)

    def updated_record(self) -> Record:
        """With the calls that compiled graphs have counted on the device."""
        for choice, count, verdicts in counters.take(self.counters):
            self.record.calls[choice] += count
            if choice.max_error is not None:
                self.record.tallies[choice.backend].add_verdicts(verdicts)
        return self.record

    def __deepcopy__(self, memo: dict[int, Any]) -> Route:
        module: Any = self.module()
        clone = Route(memo.get(id(module), module), self.name)
        clone.set_policy(self.policy)
        clone.expects_calls, clone.is_innermost = self.expects_calls, self.is_innermost
        clone.has_compiled_parts, clone.wrapper = self.has_compiled_parts, self.wrapper
        clone.own_progress = self.own_progress
        clone.trainable = copy.deepcopy(self.trainable, memo)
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
