"""One attention call, from SDPA's arguments to its result."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from attnsel.adapters.probe import autocast_dtype
from attnsel.core import masks, torch_private
from attnsel.core.call import Call, MaskKind, dtype_name
from attnsel.core.errors import Rejection, UnsupportedError, unsupported
from attnsel.core.inputs import Arguments, Inputs, normalise
from attnsel.dispatch import shortcuts
from attnsel.dispatch.adapt import run_adapted
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice, alternatives, select

_LONG = 2048
_name = functools.cache(dtype_name)


class Site(NamedTuple):
    """Where a call comes from, for error messages."""

    name: str = "this call"
    float32_weights: Callable[[], list[str]] = list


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


def _broken_promise(policy: Policy, kind: MaskKind, mask: torch.Tensor, site: Site) -> Exception:
    does = "hides some keys" if kind == "padding" else "is more than key padding"
    reason = (
        f"mask={policy.mask!r} was declared, but a {_name(mask.dtype)} mask of shape "
        f"{list(mask.shape)} arrived that {does}."
    )
    fix = 'Declare mask="padding".' if kind == "padding" else "Declare mask=True, or leave it out."
    return unsupported([Rejection(", ".join(policy.names), "mask", reason, fix)], site.name)


def _read_mask(policy: Policy, inputs: Inputs, mask: torch.Tensor, site: Site) -> masks.Reading:
    key_length = inputs.key.shape[2]
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    must_see_values = policy.mask is False or inputs.is_causal
    if masks.is_padding_by_shape(mask) and (capturing or not must_see_values):
        full = mask.shape[3] == key_length
        return masks.Reading("padding", mask if full else mask.expand(-1, 1, 1, key_length))
    if capturing or mask.is_meta:
        return masks.Reading("dense")
    reading = masks.read(mask, key_length) if mask.numel() else masks.Reading("none")
    if reading.zeros_and_ones:
        warnings.warn(
            "attnsel: a float mask of zeros and ones is added to the scores, as SDPA adds it, "
            "and hides nothing. To hide keys, pass mask.bool().",
            stacklevel=1,
        )
    if (policy.mask, reading.kind) in ((False, "padding"), (False, "dense"), ("padding", "dense")):
        raise _broken_promise(policy, reading.kind, mask, site)
    return reading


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


def _choose(policy: Policy, inputs: Inputs, call: Call, site: Site) -> tuple[Choice, Inputs]:
    choice, mask = select(policy.names, call), inputs.mask
    # Reading a mask waits for the device, so it is done only when the answer matters.
    if mask is not None and (
        choice.kernel is None or choice.mask_decides or policy.mask in (False, "padding")
    ):
        reading = _read_mask(policy, inputs, mask, site)
        if reading.kind == "none" or (reading.kind == "padding" and not call.causal):
            call, inputs = call._replace(mask=reading.kind), inputs._replace(mask=reading.keep)
            choice = select(policy.names, call)
    if choice.kernel is None:
        raise _refusal(choice, call, site)
    return choice, inputs


def native_sdpa(arguments: Arguments) -> torch.Tensor:
    output: torch.Tensor = torch_private.SDPA(
        *arguments[:6], scale=arguments.scale, enable_gqa=arguments.enable_gqa
    )
    return output


def _run_nested(policy: Policy, arguments: Arguments, site: Site) -> tuple[torch.Tensor, Choice]:
    if not {"sdpa", "auto", "fast"}.intersection(policy.names):
        reason, fix = "query is a nested tensor.", "Pad the batch and pass a mask, or use sdpa."
        raise unsupported(
            [Rejection(name, "layout", reason, fix) for name in policy.names], site.name
        )
    return native_sdpa(arguments), select(("sdpa",), Call())


def run_call(
    policy: Policy, arguments: Arguments, site: Site, training: bool
) -> tuple[torch.Tensor, Choice]:
    """`training` marks a call that is part of training although its tensors do not show it."""
    if getattr(arguments.query, "is_nested", False):
        return _run_nested(policy, arguments, site)
    signature = shortcuts.signature(policy, arguments, training)
    if (shortcut := shortcuts.known.get(signature)) is not None:
        choice, run, scale = shortcut
        return run(Inputs(*arguments[:6], scale)), choice

    inputs, shape = normalise(arguments)
    device_type = inputs.query.device.type
    autocast = autocast_dtype(device_type)
    if inputs.mask is not None:
        idle = inputs.mask.requires_grad and not torch.is_grad_enabled()
        mask = masks.compact(inputs.mask.detach() if idle else inputs.mask)
        inputs = inputs._replace(mask=cast_like_autocast(mask, autocast))
    dtypes = [autocast if autocast and x.dtype != torch.float64 else x.dtype for x in inputs[:3]]
    call = _describe(inputs, dtypes, autocast is not None, training)
    choice, inputs = _choose(policy, inputs, call, site)

    assert choice.kernel is not None
    watcher = shortcuts.Watcher(choice.kernel)
    compute = functools.reduce(
        torch.promote_types, dtypes + [torch.float32] * choice.kernel.float32
    )
    if not compute == inputs.query.dtype == inputs.key.dtype == inputs.value.dtype:
        inputs = inputs.to(compute)
    with torch.autocast(device_type, enabled=False) if autocast else contextlib.nullcontext():
        output = run_adapted(watcher.kernel, inputs, choice.dense_mask)
    output = output.to(result_dtype(*dtypes))
    output = output if output.shape == shape else output.reshape(shape)
    if signature is not None and watcher.saw_only(arguments, output):
        shortcuts.remember(signature, (choice, choice.kernel.run, inputs.scale))
    return output, choice
