"""Setting, restoring and reporting a model's backend."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from attnsel.compat import checkpoint, intercept
from attnsel.core.call import Call, Options
from attnsel.core.errors import UsageError, unsupported
from attnsel.core.keeping import KeepOutputs
from attnsel.core.sparse import options_in
from attnsel.core.spec import CallSpec
from attnsel.core.text import family
from attnsel.dispatch.progress import progress_of
from attnsel.dispatch.record import Record
from attnsel.dispatch.report import Report
from attnsel.dispatch.trainable import Trainable
from attnsel.integrations import context_parallel, diffusers, targets, transformers
from attnsel.planning.check import declared_spec, exact_alternatives, rejections_of_all
from attnsel.planning.policy import (
    BackendChoice,
    MaskPromise,
    OnNonFinite,
    Policy,
    policy_of,
    requested_policy,
    with_names,
)
from attnsel.planning.rules import Rule, Rules, requested_rules
from attnsel.planning.weights import float32_weights
from attnsel.routing import bypass, subclass
from attnsel.routing.discovery import Layer, find_layers
from attnsel.routing.intercept import require_interception
from attnsel.routing.route import Route, Setting

Autocast = torch.dtype | Literal[False] | None
_WEIGHTS_NAMED = 4


def _require_fit(policy: Policy, layers: list[Layer], what: str, autocast: Autocast) -> None:
    """Check what was declared against the accelerator, wherever the model is for now."""
    weights = []
    if autocast is False:
        weights = [
            f"{each.name}.{name}" for each in layers for name in float32_weights(each.module)
        ]
    spec = declared_spec(torch.float32 if weights else None, autocast, policy.mask, policy.training)
    rejections = rejections_of_all(policy.names, spec, None)
    if policy.sparse is not None and policy.names == ("sparse", "fast"):  # it must run some calls
        rejections += rejections_of_all(("sparse",), CallSpec(), None)
    if not rejections:
        return
    more = f" and {len(weights) - _WEIGHTS_NAMED} more" if len(weights) > _WEIGHTS_NAMED else ""
    note = f"\n    These weights are float32: {', '.join(weights[:_WEIGHTS_NAMED])}{more}."
    rejections = [
        replace(each, reason=each.reason + note) if weights and each.subject == "dtype" else each
        for each in rejections
    ]
    raise unsupported(rejections, what, exact_alternatives(spec))


def _meant_for(model: object, policy: Policy) -> dict[str, nn.Module]:
    return targets.components(model) if policy.automatic else targets.denoisers(model)


def _require_matches(rules: tuple[Rule, ...], spellings: dict[str, tuple[str, str]]) -> None:
    """The variable's rules meet every model of a program, so they may miss one."""
    left = dict(spellings)
    for rule in rules:
        matched = [name for name, each in spellings.items() if rule.matches(*each)]
        if not matched and not rule.from_variable:
            raise rule.unmatched(spellings)
        if not matched:
            warnings.warn(f"attnsel: {rule.unmatched(spellings)}", stacklevel=1)
        elif not [left.pop(name) for name in matched if name in left]:
            message = f"attnsel: the rule {rule.pattern!r} has no effect, since earlier rules "
            warnings.warn(f"{message}match all its layers. Put it before them.", stacklevel=1)


def _layers(model: object, policy: Policy, rules: tuple[Rule, ...]) -> dict[Layer, Rule | None]:
    """Those to route. A rule also reaches components that the backend is not meant for."""
    meant = _meant_for(model, policy)
    spellings = {
        layer: (layer.name, layer.name.removeprefix(f"{prefix}."), prefix in meant)
        for prefix, part in (targets.components(model) if rules else meant).items()
        for layer in find_layers(part, prefix)
    }
    if not spellings:
        raise UsageError(
            f"{type(model).__name__} has no attention to route: none of its modules calls "
            "torch.nn.functional.scaled_dot_product_attention. Pass the model that holds the "
            "attention layers, or call attnsel.attention where attention is written by hand. "
            "If it calls flash-attn, SageAttention or xformers, call attnsel.provide first."
        )
    _require_matches(rules, {layer.name: each[:2] for layer, each in spellings.items()})
    layers = {}
    for layer, (name, short_name, is_meant) in spellings.items():
        first = next((rule for rule in rules if rule.matches(name, short_name)), None)
        if first is not None or is_meant:
            layers[layer] = first
    return layers


def _attach(model: object, layers: list[Layer]) -> list[Route]:
    """Give the layers their routes, and switch their libraries over to SDPA."""
    require_interception()
    classes = [subclass.routed_class(layer.module, layer.methods) for layer in layers]
    modules = [layer.module for layer in layers]
    switches = transformers.switches_for(modules, targets.all_modules(targets.components(model)))
    switches |= {each: switch for each in modules if (switch := diffusers.switch_for(each))}

    # Nothing below can be refused.
    routes, routed = [], set(modules)
    for layer, routed_class in zip(layers, classes, strict=True):
        route = subclass.attach(layer.module, layer.name, routed_class)
        route.has_compiled_parts, route.wrapper = layer.has_compiled_parts, context_parallel
        context_parallel.serve(layer.module)
        route.expects_calls = layer.reaches_sdpa and not diffusers.is_softmax_free(layer.module)
        route.is_innermost = len(routed.intersection(layer.module.modules())) == 1
        if layer.module in switches:
            route.switch = switches[layer.module]
            route.switch.apply(layer.module)
        routes.append(route)
    return routes


def _checkpoints_around() -> list[object]:
    found = checkpoint.enclosing() if checkpoint.is_any_on_stack() else []
    return [each.identity for each in found]


def _make_others_exact(model: object, policy: Policy) -> None:
    """An earlier `fast` reached every component of a pipeline, and a name does not."""
    meant = _meant_for(model, policy)
    others = {name: part for name, part in targets.components(model).items() if name not in meant}
    for prefix, part in others.items():
        for route in filter(None, map(subclass.route_of, part.modules())):
            came_from_pipeline = route.name.split(".")[0] == prefix
            if came_from_pipeline and route.policy is not None and route.policy.may_be_lossy:
                exact = with_names(route.policy, ("auto",))
                route.settle(route.setting._replace(policy=exact, record=Record()))


def _install(
    model: object,
    backend: BackendChoice,
    mask: MaskPromise,
    autocast: Autocast,
    training: bool,
    rules: Rules,
    on_nonfinite: OnNonFinite,
    max_error: float | None,
    keep_outputs: KeepOutputs,
) -> Policy:
    declared_spec(None, autocast, mask, training)
    policy = requested_policy(backend, mask, on_nonfinite, bool(training), max_error, keep_outputs)
    ruled = _layers(model, policy, requested_rules(rules))
    policies = {
        layer: policy if rule is None else with_names(policy, rule.names, rule.sparse)
        for layer, rule in ruled.items()
    }
    for each in dict.fromkeys(policies.values()):
        layers = [layer for layer in policies if policies[layer] == each]
        what = type(model).__name__ if each == policy else family(layers[0].name)
        _require_fit(each, layers, what, autocast)
    warned: set[str] = set()
    in_place, trainable = bool(_checkpoints_around()), Trainable(targets.components(model).values())
    if not policy.may_be_lossy:
        _make_others_exact(model, policy)
    for layer, route in zip(policies, _attach(model, list(policies)), strict=True):
        sparse = options_in(backend) if (rule := ruled[layer]) is None else rule.sparse
        own_progress = sparse.progress if sparse else None
        route.settle(Setting(layer.name, policies[layer], Record(warned), own_progress, in_place))
        route.progress = progress_of(model) or route.progress
        route.trainable = trainable.with_parts_of(route.trainable)
    return policy


def _remove_route(module: nn.Module) -> None:
    route = subclass.route_of(module)
    if route is not None:
        route.set_policy(None)
        route.after_recompute(
            lambda: (
                None
                if route.policy or route.observer or route.is_paused
                else subclass.detach(module)
            )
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
    max_error: float | None = None,
    keep_outputs: KeepOutputs = "auto",
) -> None:
    """Run the attention of a module, or of a diffusers pipeline, on `backend`.

    Under one name, a call that does not fit raises UnsupportedError. Under a list, each call
    runs on the first backend that fits. ATTNSEL_BACKEND replaces `backend`.

    What is declared is checked now, and a refusal changes nothing:
        mask: False (nothing is masked), "padding" (only key padding) or True (any mask).
        autocast: the dtype that the model will run under, or False for no autocast.
        training: gradients will be needed. No call is then lossy while they are enabled.

    `rules` maps a glob over layer names to another backend; the first match wins.
    `on_nonfinite` is "retry" to run a call that gave NaN or infinity again in float32, or "raise".
    `max_error` is the relative error allowed in each head of a lossy call; the rest is exact.
    `keep_outputs` is where a checkpointed call's output waits, so that its recompute needs no
    kernel: "device", "host", or "auto" for the host where that is measured to pay.
    """
    options = (on_nonfinite, max_error, keep_outputs)
    policy = _install(model, backend, mask, autocast, training, rules, *options)
    bypass.watch_next_pass(_meant_for(model, policy), again=True)


def reset_backend(model: object) -> None:
    """Undo `set_backend`. A model that has none is left alone."""
    for module in targets.all_modules(targets.components(model)):
        _remove_route(module)
        bypass.forget(module)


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
    max_error: float | None = None,
    keep_outputs: KeepOutputs = "auto",
) -> Iterator[None]:
    """`set_backend` for one block, after which the earlier backend and its report return."""
    modules = targets.all_modules(targets.components(model))
    routes = {module: route for module in modules if (route := subclass.route_of(module))}
    before = {m: r.setting for m, r in routes.items() if r.policy is not None}
    options = (on_nonfinite, max_error, keep_outputs)
    policy = _install(model, backend, mask, autocast, training, rules, *options)
    bypass.watch_next_pass(_meant_for(model, policy), again=False)
    try:
        yield
    finally:
        # The recompute of a checkpoint around this block will enter the block again.
        around = _checkpoints_around()
        for module in modules:
            if module in before:
                routes[module].settle(before[module])
                continue
            if added := subclass.route_of(module):
                added.awaited -= [each for each in around if each is not None]
            _remove_route(module)
            if not before:
                bypass.forget(module)


@contextlib.contextmanager
def without_backend(model: object) -> Iterator[None]:
    """Leave a model's attention to torch for one block."""
    modules = filter(_is_routed, targets.all_modules(targets.components(model)))
    before = {route: route.setting for route in filter(None, map(subclass.route_of, modules))}
    for route, setting in before.items():
        route.settle(setting._replace(policy=None, record=Record()))
        route.is_paused = True
    try:
        yield
    finally:
        for route, setting in before.items():
            route.is_paused = False
            route.settle(setting)


@contextlib.contextmanager
def observing(
    model: object, observer: Callable[[str, Call, Options, bool], None]
) -> Iterator[None]:
    """Show `observer` every call. A layer keeps its backend, or else runs on plain SDPA."""
    layers = list(_layers(model, policy_of(("auto",)), ()))
    routes = _attach(model, layers)
    outer = [route.observer for route in routes]
    for layer, route in zip(layers, routes, strict=True):
        route.observer = functools.partial(observer, layer.name)
    try:
        yield
    finally:
        for layer, route, before in zip(layers, routes, outer, strict=True):
            route.observer = before
            if route.policy is None:
                _remove_route(layer.module)


def _record_of(module: nn.Module) -> Record | None:
    route = subclass.route_of(module)
    if route is None or route.policy is None:
        return bypass.record_of(module)
    record = route.updated_record()
    has_run = record.calls or record.not_routed or record.idle_when_compiled
    return record if has_run or (route.expects_calls and route.is_innermost) else None


def _unrouted_parts(model: object) -> Iterator[tuple[str, Record]]:
    """A denoiser that joined a routed pipeline later."""
    parts = targets.components(model)
    routed = {name for name, part in parts.items() if any(map(_is_routed, part.modules()))}
    if routed and any(map(targets.is_denoiser, routed)):
        for name in (each for each in parts if each not in routed and targets.is_denoiser(each)):
            if find_layers(parts[name], name):
                record = Record()
                record.not_routed["has no backend; call set_backend again"] = 0
                yield name, record


def _is_routed(module: nn.Module) -> bool:
    route = subclass.route_of(module)
    return route is not None and route.policy is not None


def report(model: object) -> Report:
    """What has run in each layer since its backend was set, and why not the others."""
    layers = {
        intercept.plain_name(name) or type(module).__name__: record
        for prefix, part in targets.components(model).items()
        for name, module in part.named_modules(prefix=prefix)
        if (record := _record_of(module))
    }
    return Report(layers | dict(_unrouted_parts(model)))
