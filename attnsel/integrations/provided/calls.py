"""What the three packages' functions share. All of it is traceable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from attnsel.compat import state
from attnsel.core.errors import Rejection, UnsupportedError, UsageError
from attnsel.masks.segments import Segments
from attnsel.routing import entry, functional


def refuse(package: str, argument: str, fix: str) -> NoReturn:
    rejection = Rejection(
        package, "argument", f"attnsel's {package} cannot honour {argument}.", fix
    )
    raise UnsupportedError(str(rejection), [rejection])


def _without_autocast(
    function: Callable[..., entry.Output], query: torch.Tensor, *args: Any, **options: Any
) -> entry.Output:
    """Unlike SDPA, the packages compute in the dtype that they are given."""
    if state.autocast_dtype(query.device.type) is None:
        return function(None, query, *args, **options)
    with torch.autocast(query.device.type, enabled=False):
        return function(None, query, *args, **options)


def dense(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads_first: bool, **options: Any
) -> entry.Output:
    """On [B, H, S, D] or on [B, S, H, D]. The output is contiguous, in the same layout."""
    entry.require_tensors(query=query, key=key, value=value)
    if not query.dim() == key.dim() == value.dim() == 4 or not len(query) == len(key) == len(value):
        layout = "[batch, heads, length, dim]" if heads_first else "[batch, length, heads, dim]"
        shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
        raise UsageError(f"This function takes {layout}, with one batch size. Got {shapes}.")
    tensors = [x if heads_first else x.transpose(1, 2) for x in (query, key, value)]
    out, lse = _without_autocast(entry.call, *tensors, enable_gqa=True, **options)
    return (out if heads_first else out.transpose(1, 2)).contiguous(), lse


def varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, **options: Any
) -> entry.Output:
    entry.require_tensors(query=query)
    return _without_autocast(functional.call_varlen, query, key, value, segments, **options)
