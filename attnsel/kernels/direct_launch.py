"""Launching a Triton kernel without Triton's own search for its compiled form."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_compiled: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int],
    types: Hashable,
    arguments: tuple[object, ...],
    constants: tuple[object, ...],
    *,
    fuse: bool = True,
    **options: int,
) -> None:
    """`types` must tell apart the device, each tensor's dtype, and which arguments are None.

    Nothing else selects a compiled form: the kernels specialise on no integer, and every pointer
    is aligned. Triton's search would cost more host time than an image-sized call takes.
    """
    key = (kernel.fn, types, constants, *options.values())
    compiled = _compiled.get(key)
    if compiled is None:  # always, under the interpreter
        _compiled[key] = kernel[grid](*arguments, *constants, enable_fp_fusion=fuse, **options)
    else:
        compiled[(*grid, 1)](*arguments, *constants)
