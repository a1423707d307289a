"""Setting, restoring and reporting a model's backend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from attnsel.core import torch_private
from attnsel.core.errors import UsageError, unsupported
from attnsel.core.inputs import Arguments
from attnsel.dispatch.check import declared_call, exact_alternatives, rejections_of
from attnsel.dispatch.policy import (
    BackendChoice,
    MaskPromise,
    OnNonFinite,
    Policy,
    requested_policy,
    with_names,
)
from attnsel.dispatch.record import Record, Report, family
from attnsel.dispatch.rules import Rule, Rules, requested_rules
from attnsel.routing import libraries, subclass, targets
from attnsel.routing.discovery import Layer, find_layers
from attnsel.routing.weights import float32_weights

Autocast = torch.dtype | Literal[False] | None
_WEIGHTS_NAMED = 4


def _require_fit(
    policy: Policy, layers: list[Layer], what: str, autocast: Autocast, training: bool
) -> None:
    """Check what was declared against the accelerator, wherever the model is for now."""
    weights = []
    if autocast is False:
        weights = [
            f"{each.name}.{name}" for each in layers for name in float32_weights(each.module)
        ]
    call = declared_call(torch.float32 if weights else None, autocast, policy.mask, training)
    rejections = rejections_of(policy.names, call, None)
    if not rejections:
        return
    more = f" and {len(weights) - _WEIGHTS_NAMED} more" if len(weights) > _WEIGHTS_NAMED else ""
    note = f"\n    These weights are float32: {', '.join(weights[:_WEIGHTS_NAMED])}{more}."
    rejections = [
        replace(each, reason=each.reason + note) if weights and each.subject == "dtype" else each
        for each in rejections
    ]
    raise unsupported(rejections, what, exact_alternatives(call))


def _policies(model: object, policy: Policy, rules: tuple[Rule, ...]) -> dict[Layer, Policy]:
    """The layers to route. A rule also reaches components that the backend is not meant for."""
    meant = targets.components(model) if policy.automatic else targets.denoisers(model)
    spellings = {
        layer: (layer.name, layer.name.removeprefix(f"{prefix}."), prefix in meant)
        for prefix, part in (targets.components(model) if rules else meant).items()
        for layer in find_layers(part, prefix)
    }
    if not spellings:
        raise UsageError(
            f"{type(model).__name__} has no attention to route: none of its modules calls "
            "torch.nn.functional.scaled_dot_product_attention. Pass the model that holds the "
            "attention layers, or call attnsel.attention where attention is written by hand."
        )
    for rule in rules:
        if not any(rule.matches(*each[:2]) for each in spellings.values()):
            raise rule.unmatched(layer.name for layer in spellings)
    policies = {}
    for layer, (name, short_name, is_meant) in spellings.items():
        first = next((rule for rule in rules if rule.matches(name, short_name)), None)
        if first is not None or is_meant:
            policies[layer] = policy if first is None else with_names(policy, first.names)
    return policies


def _install(
    model: object, policy: Policy, rules: Rules, autocast: Autocast, training: bool
) -> list[nn.Module]:
    """Returns the modules that were switched over to SDPA."""
    declared_call(None, autocast, policy.mask, training)
    policies = _policies(model, policy, requested_rules(rules))
    for each in dict.fromkeys(policies.values()):
        layers = [layer for layer in policies if policies[layer] == each]
        what = type(model).__name__ if each == policy else family(layers[0].name)
        _require_fit(each, layers, what, autocast, training)
    classes = [subclass.routed_class(layer) for layer in policies]
    routed = {layer.module for layer in policies}
    parts = {n: p for n, p in targets.components(model).items() if routed.intersection(p.modules())}

    # Nothing below can be refused.
    switched = [module for module in targets.all_modules(parts) if libraries.switch_to_sdpa(module)]
    for layer, routed_class in zip(policies, classes, strict=True):
        route = subclass.attach(layer, routed_class)
        route.name, route.policy, route.record = layer.name, policies[layer], Record()
        is_innermost = len(routed.intersection(layer.module.modules())) == 1
        route.expects_calls = is_innermost and not libraries.is_softmax_free(layer.module)
    return switched


def _remove_route(module: nn.Module) -> None:
    route = subclass.route_of(module)
    if route is not None:
        route.policy = None
        route.after_recompute(
            lambda: None if route.policy or route.observer else subclass.detach(module)
        )


def set_backend(
    model: object,
    backend: BackendChoice = "auto",
    *,
    mask: MaskPromise = None,
    autocast: Autocast = None,
    training: bool = False,
    rules: Rules = None,
    on_nonfinite: OnNonFinite = None,
) -> None:
    """Run the attention of a module, or of a diffusers pipeline, on `backend`.

    Under one name, a call that does not fit raises UnsupportedError. Under a list, each call
    runs on the first backend that fits. ATTNSEL_BACKEND replaces `backend`.

    What is declared is checked now, and a refusal changes nothing:
        mask: False (nothing is masked), "padding" (only key padding) or True (any mask).
        autocast: the dtype that the model will run under, or False for no autocast.
        training: gradients will be needed.

    `rules` maps a glob over layer names to another backend; the first match wins.
    `on_nonfinite` is "retry" to run a call that gave NaN or infinity again in float32, or "raise".
    """
    _install(model, requested_policy(backend, mask, on_nonfinite), rules, autocast, training)


def reset_backend(model: object) -> None:
    """Undo `set_backend`. A model that has none is left alone."""
    for module in targets.all_modules(targets.components(model)):
        _remove_route(module)
        libraries.switch_back(module)


@contextlib.contextmanager
def use_backend(
    model: object,
    backend: BackendChoice = "auto",
    *,
    mask: MaskPromise = None,
    autocast: Autocast = None,
    training: bool = False,
    rules: Rules = None,
    on_nonfinite: OnNonFinite = None,
) -> Iterator[None]:
    """`set_backend` for one block, after which the earlier backend and its report return."""
    modules = targets.all_modules(targets.components(model))
    routes = {module: route for module in modules if (route := subclass.route_of(module))}
    before = {m: (r.name, r.policy, r.record) for m, r in routes.items() if r.policy is not None}
    switched = _install(
        model, requested_policy(backend, mask, on_nonfinite), rules, autocast, training
    )
    try:
        yield
    finally:
        for module in switched:
            libraries.switch_back(module)
        for module in modules:
            if module in before:
                route = routes[module]
                route.name, route.policy, route.record = before[module]
            else:
                _remove_route(module)


@contextlib.contextmanager
def observing(model: object, observer: Callable[[str, Arguments, bool], None]) -> Iterator[None]:
    """Show `observer` every call. A layer keeps its backend, or else runs on plain SDPA."""
    layers = list(_policies(model, Policy(("auto",)), ()))
    classes = [subclass.routed_class(layer) for layer in layers]
    modules = targets.all_modules(targets.components(model))
    switched = [module for module in modules if libraries.switch_to_sdpa(module)]
    routes = [subclass.attach(*each) for each in zip(layers, classes, strict=True)]
    outer = [route.observer for route in routes]
    for layer, route in zip(layers, routes, strict=True):
        route.observer, route.lull = functools.partial(observer, layer.name), None
    try:
        yield
    finally:
        for module in switched:
            libraries.switch_back(module)
        for layer, route, before in zip(layers, routes, outer, strict=True):
            route.observer = before
            if route.policy is None:
                _remove_route(layer.module)


def report(model: object) -> Report:
    """What has run in each layer since its backend was set, and why not the others."""
    return Report(
        {
            torch_private.plain_name(name) or type(module).__name__: route.record
            for prefix, part in targets.components(model).items()
            for name, module in part.named_modules(prefix=prefix)
            if (route := subclass.route_of(module)) and route.policy is not None
            if route.expects_calls or route.record.total
        }
    )
