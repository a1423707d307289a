"""Reading the Python stack without changing the program on it."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any


def frames(start: types.FrameType | None) -> Iterator[types.FrameType]:
    """From `start` outwards."""
    while start is not None:
        yield start
        start = start.f_back


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which keeps deleted tensors alive.

    Not for the frame of a running trace or profile function, whose locals Python would then unset.
    """
    copy = frame.f_locals
    found = dict(copy)
    # The frame, `copy` and the argument. A fourth would be the program's own `locals()`.
    is_ours = type(copy) is dict and sys.getrefcount(copy) <= 3
    if is_ours and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        copy.clear()
    return found


def self_of(frame: types.FrameType) -> object:
    return locals_of(frame).get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
