"""Importing the real attention packages, also after `attnsel.provide` has taken their names."""

from __future__ import annotations

import importlib
import types

_hidden: dict[str, types.ModuleType | BaseException] = {}
"""What importing each provided name gave before it was provided."""


def import_real(name: str) -> types.ModuleType:
    found = _hidden[name] if name in _hidden else importlib.import_module(name)
    if isinstance(found, BaseException):
        raise found
    return found


def try_import(name: str) -> types.ModuleType | BaseException:
    try:
        return import_real(name)
    except (Exception, SystemExit) as error:
        return error


def hide(name: str) -> types.ModuleType | None:
    """Keep the real module for the adapters, and return it if it loads."""
    found = _hidden[name] = try_import(name)
    return None if isinstance(found, BaseException) else found


def is_hidden(name: str) -> bool:
    return name in _hidden
