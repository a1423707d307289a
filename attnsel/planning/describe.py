"""A call's key, which every call works out, and its CallSpec, which only a new plan needs."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch

from attnsel.compat import ops, state
from attnsel.core.call import EXAMPLE, READ, Call, Options
from attnsel.core.spec import SUBCLASS, TRANSFORM, CallSpec, MaskSpec, Switches
from attnsel.masks.convert import is_key_mask
from attnsel.masks.runs import Runs
from attnsel.planning.policy import Policy


class Conditions:
    """What a plan depends on besides the call itself. No policy leaves the call to torch."""

    opaque: str = ""
    reentrant: bool = False
    """It trains with gradients off, as compiled code and a reentrant checkpoint's first pass do."""
    is_early: bool = False
    """The denoising run has not reached `Sparse.start`."""
    has_huge_logits: bool = False

    def __init__(self, policy: Policy | None = None, training: bool = False) -> None:
        self.policy, self.training = policy, training


def key_of(call: Call, options: Options, conditions: Conditions) -> Hashable:
    """All that a plan depends on, from the call as it came. It asks torch for nothing else."""
    query, key, value, mask = call.query, call.key, call.value, call.mask
    device = query.device
    return (
        options,
        conditions.policy,
        conditions.opaque,
        conditions.training,
        conditions.reentrant,
        conditions.is_early,
        conditions.has_huge_logits,
        query.shape, query.stride(), query.dtype, device,
        key.shape, key.stride(), key.dtype, key.get_device(),
        value.shape, value.stride(), value.dtype, value.get_device(),
        (query.storage_offset() | key.storage_offset() | value.storage_offset()) & 7,  # type: ignore[operator]
        None if mask is None else (
            mask.shape, mask.stride(), mask.dtype, mask.device, mask.requires_grad,
            torch.is_grad_enabled(), state.is_capturing(device),
            conditions.opaque == TRANSFORM and state.is_batched(mask),
        ),
        call.structure and call.structure.form,
        state.is_any_autocast_enabled() and state.autocast_dtype(device.type),
        ops.switches(),
    )  # fmt: skip


def _describe_mask(call: Call, options: Options, conditions: Conditions) -> MaskSpec | None:
    mask, opaque, reentrant = call.mask, conditions.opaque, conditions.reentrant
    found = call.structure.form if isinstance(call.structure, Runs) else None
    if mask is None:
        return found
    batched = opaque == TRANSFORM and state.is_batched(mask)
    gradient: bool | None = mask.requires_grad and (reentrant or torch.is_grad_enabled())
    # Without dropout, a recompute that turns out to need the gradient may use another kernel.
    is_hidden = batched or (reentrant and options.dropout_p > 0)
    if is_hidden and not gradient and mask.is_floating_point():
        gradient = None
    # A trace or a CUDA graph would keep what was read, and be run again with another mask.
    readable = (
        not (READ in options.applied or gradient or batched or mask.is_meta)
        and opaque in ("", TRANSFORM, SUBCLASS)
        and not state.is_capturing(mask.device)
        and not (options.return_lse and mask.is_floating_point())  # its offset would be lost
    )
    # A mask and `is_causal` are merged into one.
    is_padding = is_key_mask(mask) and not options.is_causal
    facts = (mask.shape, mask.dtype, found is None or found.empty_rows, gradient, readable)
    return MaskSpec("padding" if is_padding else "dense", *facts, blocks=found and found.blocks)


def describe(call: Call, options: Options, conditions: Conditions) -> CallSpec:
    """Of a call that has been normalised."""
    query, key, value = call.tensors
    *switches, deterministic = ops.switches()
    return CallSpec(
        query_shape=query.shape,
        key_shape=key.shape,
        value_shape=value.shape,
        query_strides=query.stride(),
        key_strides=key.stride(),
        value_strides=value.stride(),
        misaligned_start=any(x.storage_offset() % 8 != 0 for x in call.tensors),
        query_dtype=query.dtype,
        key_dtype=key.dtype,
        value_dtype=value.dtype,
        device=query.device,
        mask=_describe_mask(call, options, conditions),
        mask_read=READ in options.applied,
        reshaped=options.reshaped,
        dropout=options.dropout_p,
        causal=options.is_causal,
        scale=options.scale,
        return_lse=options.return_lse,
        keeps_lse=options.keeps_lse,
        training=conditions.training,
        autocast=state.autocast_dtype(query.device.type),
        deterministic=deterministic,
        enabled=Switches(*switches),
        opaque=conditions.opaque,
        is_example=EXAMPLE in options.applied,
        sparse=conditions.policy.sparse if conditions.policy else None,
        max_error=conditions.policy.max_error if conditions.policy else None,
    )


def compute_dtype(spec: CallSpec, float32: bool = False) -> torch.dtype:
    """The widest of the call's dtypes after autocast."""
    dtypes: list[torch.dtype] = [getattr(torch, name) for name in spec.cast_dtypes]
    return functools.reduce(torch.promote_types, dtypes + [torch.float32] * float32)


def result_dtype(query: torch.dtype, key: torch.dtype, value: torch.dtype) -> torch.dtype:
    """Of mixed inputs the narrowest, which is the dtype that the rest of the model is in."""
    narrowest = value
    for dtype in (query, key):
        narrowest = dtype if dtype.itemsize < narrowest.itemsize else narrowest
    return narrowest
