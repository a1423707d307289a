"""An offloader may hand saved tensors back in another layout, which a fused backward misreads."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from attnsel.compat.names import private
from attnsel.core.tensors import with_strides

Layout = tuple[int, ...] | None
_UNKNOWN = (None, None)
top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda _: _UNKNOWN)
"""`top_hooks(True)` gives the innermost `saved_tensors_hooks`, or None. torch 2.7 cannot say."""


def layouts_if_hooked(tensors: Sequence[torch.Tensor | None]) -> list[Layout]:
    return [] if top_hooks(True) is None else [x if x is None else x.stride() for x in tensors]


def in_layout(tensor: Any, strides: Layout) -> Any:
    return (
        tensor if strides is None or tensor.stride() == strides else with_strides(tensor, strides)
    )


def keeping_layouts() -> contextlib.AbstractContextManager[object]:
    """What is saved in this block goes through the present hooks, and comes back as it was."""
    pack, unpack = top_hooks(True) or _UNKNOWN
    if pack is None or unpack is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (pack(tensor), tensor.stride()),
        lambda packed: in_layout(unpack(packed[0]), packed[1]),
    )
