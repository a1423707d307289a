"""One attention layer's backend, and the rule that a recompute repeats its forward."""

from __future__ import annotations

import secrets
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnsel.adapters import sdpa
from attnsel.core import torch_private
from attnsel.core.errors import Rejection, unsupported
from attnsel.core.inputs import Arguments
from attnsel.core.torch_private import Region
from attnsel.dispatch.nonfinite import run_guarded
from attnsel.dispatch.policy import BackendChoice, Policy, requested_policy
from attnsel.dispatch.record import Record, family
from attnsel.dispatch.run import native_sdpa
from attnsel.dispatch.select import Choice
from attnsel.dispatch.site import Pins, Site
from attnsel.routing.lull import Lull
from attnsel.routing.weights import float32_weights

FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_UNREPORTED = Record()
_SCOPE_MODULE = "attnsel.routing.scope"  # where a layer's routed methods are entered
_routes: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()
_pins: weakref.WeakKeyDictionary[object, Pins] = weakref.WeakKeyDictionary()


def _regions_around_call() -> tuple[list[Region], int]:
    if not torch_private.may_be_in_region():
        return [], 0
    return torch_private.enclosing_regions(_SCOPE_MODULE)


def _is_hidden_training(regions: list[Region]) -> bool:
    return any(region.reentrant for region in regions)


def _is_recompute(regions: list[Region]) -> bool:
    return bool(regions) and regions[-1].replaying


def _pins_of(regions: list[Region]) -> Pins | None:
    """Shared by a checkpoint, its recompute, and the checkpoints inside either."""
    markers = [region.marker for region in regions if region.marker is not None]
    if not markers:
        return None
    pins = _pins.setdefault(markers[-1], Pins())
    for marker in markers[:-1]:
        _pins[marker] = pins
    return pins


class Route:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = weakref.ref(module)
        self.name = name
        self.policy = None
        self.record = Record()
        self.expects_calls = False
        """A forward without an SDPA call is worth reporting."""
        self._policies: weakref.WeakKeyDictionary[object, Policy | None] = (
            weakref.WeakKeyDictionary()
        )
        self._awaited: weakref.WeakSet[object] = weakref.WeakSet()
        self.is_fused = isinstance(module, FUSED_LAYERS)
        self.ordinary_choice: Choice | None = None
        self.observer: Callable[[Arguments, bool], None] | None = None
        """It gets each call, and whether that is training although its tensors do not show it."""
        self.excused = False
        self.ordinary_calls = 0
        """Calls that ran just as they would have without attnsel."""
        self.has_run = False
        number = secrets.randbits(62)
        _routes[number] = self
        # Compiled code names its layer with a tensor. A constant would compile each layer anew.
        with torch.inference_mode(False):
            self.token = torch.tensor([number], device="cpu")

    @property
    def policy(self) -> Policy | None:
        """None once removed, while a checkpoint has yet to recompute this layer."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        self._policy = policy
        self.lull: Lull | None = None
        self.may_compute_in_float32 = policy is not None and (
            "fp32" in policy.names or policy.on_nonfinite is not None
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Route:
        module: Any = self.module()
        copy = Route(memo.get(id(module), module), self.name)
        copy.policy, copy.expects_calls = self.policy, self.expects_calls
        return copy

    def after_recompute(self, action: Callable[[], None]) -> None:
        """Act now, or once the checkpoints that have yet to rerun this layer are gone."""
        marker = next(iter(self._awaited), None)
        if marker is None:
            action()
        else:
            weakref.finalize(marker, self.after_recompute, action).atexit = False

    def _float32_weights(self) -> list[str]:
        module = self.module()
        return [] if module is None else float32_weights(module)

    def _policy_within(self, regions: list[Region]) -> Policy | None:
        """The policy of the forward that is being recomputed, else the current one."""
        policy = self.policy
        if _is_recompute(regions):
            # A forward that was not seen came before set_backend only if none has been seen.
            policy = self._policies.get(regions[-1].marker, policy if self.has_run else None)
            self._awaited.discard(regions[-1].marker)
        for region in regions:
            if not region.replaying and region.marker is not None:
                self._policies[region.marker] = policy
                if policy is not None and not region.compiled:
                    self._awaited.add(region.marker)
        return policy

    def run(self, arguments: Arguments, compiled: bool = False) -> torch.Tensor:
        regions, inside_layer = _regions_around_call()
        policy = self._policy_within(regions) if regions else self.policy
        training = _is_hidden_training(regions)
        if self.observer is not None and not _is_recompute(regions):
            self.observer(arguments, training)
        if policy is None:
            self.excused = True
            return native_sdpa(arguments)
        self.has_run = True
        if any(not region.compiled for region in regions[:inside_layer]):
            reason = (
                "attention is called inside a checkpointed function or an autograd.Function, "
                "whose backward would rerun it outside this layer, on another backend."
            )
            fix = "Checkpoint a module or one of its methods instead."
            raise unsupported(
                [Rejection(", ".join(policy.names), "training", reason, fix)], self.name
            )
        pins, recomputing = _pins_of(regions), _is_recompute(regions)
        site = Site(self.name, self._float32_weights, id(self), compiled, pins, recomputing)
        output, choice = run_guarded(policy, arguments, site, training, self.record)
        if choice.backend == "sdpa" and policy.is_hands_off and sdpa.needs_no_help(arguments):
            self.ordinary_choice, self.ordinary_calls = choice, self.ordinary_calls + 1
        return output

    def note_bypass(self) -> None:
        self.record.bypasses += 1
        if self.record.bypasses == 1 and not self.record.total:
            warnings.warn(
                f"attnsel: {family(self.name)} ran without calling scaled_dot_product_attention, "
                "so the backend did not apply. Switch it to its SDPA implementation "
                "(for nn.MultiheadAttention, pass need_weights=False).",
                stacklevel=1,
            )


def run_unrouted(
    backend: BackendChoice, arguments: Arguments, compiled: bool = False
) -> torch.Tensor:
    """Run a call that belongs to no layer."""
    regions = _regions_around_call()[0]
    site = Site(compiled=compiled, pins=_pins_of(regions), recomputing=_is_recompute(regions))
    training = _is_hidden_training(regions)
    return run_guarded(requested_policy(backend), arguments, site, training, _UNREPORTED)[0]


def route_of_token(token: torch.Tensor) -> Route:
    route = _routes.get(int(token))
    if route is None:
        raise RuntimeError(
            "attnsel: this graph belongs to a layer whose backend is gone. "
            "Call attnsel.reset_backend(model) before exporting a model."
        )
    return route
