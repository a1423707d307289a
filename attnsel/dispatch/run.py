"""One attention call, from SDPA's arguments to its result."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace

import torch

from attnsel.adapters.probe import autocast_dtype
from attnsel.adapters.registry import AUTOMATIC
from attnsel.core import masks, torch_private
from attnsel.core.call import Call, dtype_name
from attnsel.core.errors import Rejection, UnsupportedError, unsupported
from attnsel.core.inputs import Arguments, Inputs, normalise
from attnsel.core.mask_reading import NO_MASK, UNREAD_PADDING, Reading
from attnsel.dispatch import head_start, looks, masking, padded, shortcuts
from attnsel.dispatch.adapt import widened
from attnsel.dispatch.measured import automatic
from attnsel.dispatch.measured.automatic import Outcome
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice, alternatives, select
from attnsel.dispatch.site import Site

_LONG = 2048
_name = functools.cache(dtype_name)


def cast_like_autocast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def result_dtype(query: torch.dtype, key: torch.dtype, value: torch.dtype) -> torch.dtype:
    """Of mixed inputs the narrowest, which is the dtype that the rest of the model is in."""
    narrowest = value
    for dtype in (query, key):
        narrowest = dtype if dtype.itemsize < narrowest.itemsize else narrowest
    return narrowest


def _describe(inputs: Inputs, dtypes: list[torch.dtype], autocast: bool, training: bool) -> Call:
    query, key, value, mask = inputs[:4]
    device = query.device
    return Call(
        dtypes=(_name(dtypes[0]), _name(dtypes[1]), _name(dtypes[2])),
        head_dim=max(query.shape[3], value.shape[3]),
        mask="none" if mask is None else "dense",
        training=training or inputs.needs_gradient,
        dropout=inputs.dropout_p,
        causal=inputs.is_causal,
        mask_gradient=mask is not None and mask.requires_grad and torch.is_grad_enabled(),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        autocast=autocast,
        long=min(query.shape[2], key.shape[2]) >= _LONG,
        device=(device.type, device.index),
    )


def _refusal(choice: Choice, call: Call, site: Site) -> UnsupportedError:
    rejections = list(choice.skipped)
    weights = site.float32_weights() if "float32" in (call.dtypes or ()) else []
    for index, rejection in enumerate(rejections):
        if weights and rejection.subject == "dtype":
            reason = (
                f"{rejection.reason}\n    This layer has float32 weights: {', '.join(weights)}."
            )
            rejections[index] = replace(rejection, reason=reason)
    return unsupported(rejections, site.name, alternatives(call))


def native_sdpa(arguments: Arguments) -> torch.Tensor:
    output: torch.Tensor = torch_private.SDPA(
        *arguments[:6], scale=arguments.scale, enable_gqa=arguments.enable_gqa
    )
    return output


def _run_natively(policy: Policy, arguments: Arguments, site: Site) -> tuple[torch.Tensor, Choice]:
    if not {"sdpa", "auto", "fast"}.intersection(policy.names):
        reason, fix = "query is a nested tensor.", "Pad the batch and pass a mask, or use sdpa."
        if not arguments.query.is_nested:
            reason, fix = "query is a DTensor.", "Pass each rank's local tensors, or use sdpa."
        raise unsupported(
            [Rejection(name, "layout", reason, fix) for name in policy.names], site.name
        )
    return native_sdpa(arguments), select(("sdpa",), Call())


def _may_measure(inputs: Inputs) -> bool:
    return (
        inputs.operations > 0
        and inputs.value.numel() > 0
        and all(map(torch_private.is_plain, inputs[:3]))
        and any(torch_private.sdpa_switches())
        and not torch_private.wants_repeatable_results()
    )


def _run_chosen(
    policy: Policy, inputs: Inputs, call: Call, reading: Reading, site: Site
) -> Outcome:
    notes, final = None, True
    if policy.measure and _may_measure(inputs):
        place = min(policy.names.index(n) for n in AUTOMATIC if n in policy.names)
        named = select(policy.names[:place], call)
        if named.kernel is None:
            name = policy.names[place]
            result = automatic.run(name, widened(inputs, call), call, reading, named.skipped, site)
            if isinstance(result, Outcome):
                return result
            notes, final = result, result is not None
            # A lossy backend that has not won its race is not fallen back on.
            policy = policy._replace(names=(*policy.names[:place], "auto"))
    choice = select(policy.names, call)
    if choice.kernel is None:
        raise _refusal(choice, call, site)
    ways = padded.ways(choice, inputs, reading)
    cheap = len(ways) > 1 and "mask" in ways and not looks.is_repaid(inputs, call)
    inputs = widened(inputs, call, choice.kernel.float32)
    output = padded.run_masked(choice.kernel, "mask" if cheap else ways[0], inputs, reading)
    return Outcome(output, notes.reported(choice) if notes else choice, final)


def _run_with_mask(
    policy: Policy, inputs: Inputs, call: Call, source: torch.Tensor | None, site: Site
) -> Outcome:
    """`source` is the caller's own mask."""
    mask = inputs.mask
    assert mask is not None

    def run(reading: Reading) -> Outcome:
        if rejection := masking.broken_promise(policy, reading, mask):
            raise unsupported([rejection], site.name)
        return _run_chosen(policy, *masking.simplify(inputs, call, reading), site)

    if (reading := masking.without_a_look(policy, inputs, call)) is not None:
        outcome = run(reading)
        goes_as_it_is = reading is UNREAD_PADDING and mask.shape[3] > 1
        return outcome._replace(final=outcome.final and goes_as_it_is)
    lengths = (inputs.query.shape[2], inputs.key.shape[2])
    look = looks.Look(mask, lengths, None if site.compiled else source, site.layer)
    return head_start.run_with(look, run, policy, inputs, call, site)._replace(final=False)


def run_call(
    policy: Policy, arguments: Arguments, site: Site, training: bool
) -> tuple[torch.Tensor, Choice]:
    """`training` marks a call that is part of training although its tensors do not show it."""
    if getattr(arguments.query, "is_nested", False) or hasattr(arguments.query, "device_mesh"):
        return _run_natively(policy, arguments, site)
    signature = (
        None
        if site.pins and site.pins.candidates
        else shortcuts.signature(policy, arguments, (training, site.is_eager_layer))
    )
    if (shortcut := shortcuts.known.get(signature)) is not None:
        return shortcut.kernel(Inputs(*arguments[:6], shortcut.scale)), shortcut.choice

    inputs, shape = normalise(arguments)
    autocast = autocast_dtype(inputs.query.device.type)
    dtypes = [autocast if autocast and x.dtype != torch.float64 else x.dtype for x in inputs[:3]]
    call = _describe(inputs, dtypes, autocast is not None, training)
    if inputs.mask is not None:
        idle = inputs.mask.requires_grad and not torch.is_grad_enabled()
        mask = masks.compact(inputs.mask.detach() if idle else inputs.mask)
        inputs = inputs._replace(mask=cast_like_autocast(mask, autocast))

    with torch_private.without_autocast() if autocast else contextlib.nullcontext():
        if inputs.mask is None:
            outcome = _run_chosen(policy, inputs, call, NO_MASK, site)
        else:
            outcome = _run_with_mask(policy, inputs, call, arguments.attn_mask, site)
    output, choice = outcome.output.to(result_dtype(*dtypes)), outcome.choice
    if signature is not None and outcome.final and choice.kernel is not None:
        uncast = {x.dtype for x in inputs[:3]} == {output.dtype} and not choice.kernel.float32
        if uncast:
            shortcuts.remember(signature, choice, arguments, inputs, autocast is not None)
    return output if output.shape == shape else output.reshape(shape), choice
