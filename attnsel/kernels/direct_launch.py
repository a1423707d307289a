"""Launching a Triton kernel without Triton's own search for its compiled form."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from attnsel.core.cache import BoundedCache

_compiled: BoundedCache[Hashable, Any] = BoundedCache(4096)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    types: Hashable,
    arguments: tuple[object, ...],
    constants: tuple[object, ...],
    *,
    fuse: bool = True,
    **options: int,
) -> None:
    """`types` must tell apart all that Triton specialises on, since every pointer is aligned.

    That is the device, each tensor's dtype, which arguments are None, and any integer that is not
    in `do_not_specialize`. Triton's search would cost more host time than an image-sized call.
    """
    key = (kernel.fn, types, constants, *options.values())
    compiled = _compiled.get(key)
    if compiled is None:  # always, under the interpreter
        _compiled.put(key, kernel[grid](*arguments, *constants, enable_fp_fusion=fuse, **options))
    else:
        compiled[(*grid, 1, 1)[:3]](*arguments, *constants)
