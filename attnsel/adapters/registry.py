"""Every backend by name, built in or registered."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from attnsel.adapters import (
    cudnn,
    efficient,
    flash,
    flash3,
    flash4,
    flex,
    fp32,
    int8,
    int8_train,
    kitchen,
    sage,
    sage3,
    sdpa,
    sdpa_flash,
    sdpa_math,
    sparse,
    xformers,
)
from attnsel.adapters.custom import custom_backend
from attnsel.core import names
from attnsel.core.backend import Backend
from attnsel.core.cache import clear_caches
from attnsel.core.errors import UsageError
from attnsel.core.limits import Limits

_ONLY_WHEN_NAMED = (sparse.BACKEND, *sage.NAMED_KERNELS)
BUILT_IN = (
    sdpa.BACKEND,
    cudnn.BACKEND,
    efficient.BACKEND,
    sdpa_math.BACKEND,
    fp32.BACKEND,
    flash.BACKEND,
    sdpa_flash.BACKEND,
    flash3.BACKEND,
    flash4.BACKEND,
    xformers.BACKEND,
    sage.BACKEND,
    int8.BACKEND,
    int8.FP8_BACKEND,
    int8.FULL_BACKEND,
    int8_train.BACKEND,
    kitchen.BACKEND,
    flex.BACKEND,
    sage3.BACKEND,
    *_ONLY_WHEN_NAMED,
)
_names = dict(names.BUILT_IN)
_backends = {backend.name: backend for backend in BUILT_IN}


def all_backends() -> list[Backend]:
    """`sparse` and Sage's single kernels are left out. They run only when they are named."""
    return [each for each in _backends.values() if each not in _ONLY_WHEN_NAMED]


def backend_named(name: str) -> Backend:
    return _backends[name]


def parse_names(choice: object, origin: str = "") -> tuple[str, ...]:
    if isinstance(choice, str) and (choice in _backends or choice in names.AUTOMATIC):
        return (choice,)
    return names.parse(choice, _names, origin)


def register_backend(
    name: str,
    function: Callable[..., torch.Tensor],
    *,
    limits: Limits | None = None,
    label: str | None = None,
    exact: bool = True,
) -> None:
    """Make `function`, which has SDPA's signature, a backend. It replaces one of the same name.

    It gets 4-D tensors of one dtype, with autocast off. If it is not `exact`, it never gets a
    call that needs gradients.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
        raise UsageError(f"{name!r} cannot name a backend; use letters, digits and underscores.")
    if names.spelling(name) in names.BUILT_IN:
        taken = names.BUILT_IN[names.spelling(name)]
        raise UsageError(f"{name!r} already means {taken}; use another, such as 'my_{name}'.")
    if not callable(function):
        raise UsageError(
            f"Backend {name} needs a function with SDPA's signature, not {function!r}."
        )
    if not isinstance(limits, Limits | None):
        raise UsageError(f"limits must be an attnsel.Limits or None, not {limits!r}.")
    name = _names.setdefault(names.spelling(name), name)
    _backends[name] = custom_backend(name, function, limits or Limits(), label or name, exact)
    clear_caches()
