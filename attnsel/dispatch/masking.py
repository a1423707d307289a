"""Deciding whether a call's mask is worth a look, and holding it to what was promised."""

from __future__ import annotations

import torch

from attnsel.adapters import registry
from attnsel.core import masks, torch_private
from attnsel.core.call import Call, dtype_name
from attnsel.core.errors import Rejection
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import NO_MASK, UNREAD, UNREAD_PADDING, Reading
from attnsel.dispatch import looks
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import select

_ALLOWED = {False: ("none",), "padding": ("none", "padding")}


def _is_readable(mask: torch.Tensor) -> bool:
    """A CUDA graph is replayed with other values than it was captured with."""
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and not mask.is_meta and not torch_private.is_batched(mask)


def without_a_look(policy: Policy, inputs: Inputs, call: Call) -> Reading | None:
    """None if the mask's values are needed, or worth having."""
    mask = inputs.mask
    assert mask is not None
    if not mask.numel():
        return NO_MASK
    if mask.requires_grad:
        return UNREAD
    by_shape = masks.is_padding_by_shape(mask) and not inputs.is_causal
    choice = select(policy.names, call._replace(mask="padding") if by_shape else call)
    if not _is_readable(mask):
        return UNREAD_PADDING if by_shape and choice.takes_mask else UNREAD

    unverified = policy.mask is False or (policy.mask == "padding" and not by_shape)
    if not unverified and choice.takes_mask and not choice.mask_decides:
        assert choice.kernel is not None
        has_own_way = (
            choice.kernel.key_padding or registry.backend_named(choice.backend).fingerprint
        )
        # A trace would keep what was read as a constant.
        gains = torch_private.is_plain(mask) and looks.is_repaid(inputs, call)
        if (has_own_way and choice.backend in policy.names) or not gains:
            return UNREAD_PADDING if by_shape else UNREAD
    return None


def broken_promise(policy: Policy, reading: Reading, mask: torch.Tensor) -> Rejection | None:
    if policy.mask not in _ALLOWED or reading.kind in _ALLOWED[policy.mask]:
        return None
    if reading is UNREAD_PADDING or (reading is UNREAD and not _is_readable(mask)):
        return None
    padding = reading.kind == "padding"
    reason = (
        f"mask={policy.mask!r} was declared, but a {dtype_name(mask.dtype)} mask of shape "
        f"{list(mask.shape)} arrived that "
        f"{'hides some keys' if padding else 'is more than key padding'}."
    )
    fix = 'Declare mask="padding".' if padding else "Declare mask=True, or leave it out."
    return Rejection(", ".join(policy.names), "mask", reason, fix)


def simplify(inputs: Inputs, call: Call, reading: Reading) -> tuple[Inputs, Call, Reading]:
    """Take the mask out of the call wherever its reading says the same."""
    if reading.kind == "dense" or (reading.kind == "padding" and inputs.is_causal):
        return inputs, call, reading if reading.kind == "dense" else UNREAD
    if reading.kind == "causal":
        inputs, call = inputs._replace(is_causal=True), call._replace(causal=True)
    if reading.kind != "padding":
        return inputs._replace(mask=None), call._replace(mask="none"), NO_MASK
    if reading.padding is not None:
        kind = "padding" if reading.padding.hides_keys else "none"
        return inputs._replace(mask=None), call._replace(mask=kind), reading  # type: ignore[arg-type]
    assert inputs.mask is not None
    if inputs.mask.shape[3] == 1:
        inputs = inputs._replace(mask=inputs.mask.expand(-1, 1, 1, inputs.key.shape[2]))
    return inputs, call._replace(mask="padding"), reading
