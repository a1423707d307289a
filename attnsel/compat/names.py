"""Looking up torch's private names, so that a missing one disables only what needs it."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from typing import Any, NoReturn

import torch

from attnsel.core.errors import Rejection, UnsupportedError

UPGRADE = "Upgrade attnsel, or go back to an earlier torch."
missing: list[str] = []
"""The names that were needed and not found, which `doctor` shows."""


@functools.cache
def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        return None


def refuse(reason: str, fix: str = UPGRADE) -> NoReturn:
    rejection = Rejection("attnsel", "package", reason, fix)
    raise UnsupportedError(f"attnsel: {rejection}", [rejection])


def _refuse_name(path: str, *_: object, **__: object) -> NoReturn:
    refuse(f"torch {torch.__version__} has no torch.{path}.")


def private(path: str, fallback: Any = None) -> Any:
    """`torch.<path>`, else `fallback`, else a function that raises when it is called."""
    found = _find(path)
    if found is None and fallback is None:
        missing.extend({f"torch.{path}"} - set(missing))
        return functools.partial(_refuse_name, path)
    return fallback if found is None else found


def required(path: str) -> Any:
    """`torch.<path>`, for use now."""
    return _find(path) or _refuse_name(path)


without_modes = private("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)


def hint(size: Any) -> int:
    """The value that a symbolic size has in the call that is being compiled."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)
