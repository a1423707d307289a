"""Every backend by name, and the reading of names as users write them."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable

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
    kitchen,
    sage,
    sage3,
    sdpa,
    sdpa_flash,
    sdpa_math,
    xformers,
)
from attnsel.adapters.custom import custom_backend
from attnsel.core.backend import Backend
from attnsel.core.cache import clear_caches
from attnsel.core.errors import UsageError, nearest
from attnsel.core.limits import Limits

AUTOMATIC = ("auto", "fast")
_RESERVED_BACKENDS = (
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
)
# Programs may already register these names, and then keep their own meaning of them.
BUILT_IN = (
    *_RESERVED_BACKENDS,
    int8.FULL_BACKEND,
    kitchen.BACKEND,
    flex.BACKEND,
    sage3.BACKEND,
    *sage.NAMED_KERNELS,
)
# What diffusers, OneTrainer and ComfyUI store. A Hub name means the installed package's kernel.
STORED_NAMES = {
    "sdpa": ("split", "sub_quad"),
    "flash": ("flash_hub", "flash_varlen_hub", "flash_split"),
    "flash3": ("_flash_3_hub", "_flash_3_varlen_hub"),
    "flash4": ("flash_4_hub",),
    "sage": ("sage_hub",),
}
NO_ADAPTER = {
    "_native_npu": "sdpa",
    "_native_xla": "sdpa",
    "aiter": "flash",
    "aiter_fa2_hub": "flash",
    "aiter_sage_hub": "sage",
}
"""Their other names, each with what to use instead."""
_IGNORED = re.compile(r"""[\s_"'-]""")


def _spelling(text: str) -> str:
    return _IGNORED.sub("", text).lower()


def _names_of(backends: Iterable[Backend]) -> dict[str, str]:
    return {
        _spelling(alias): each.name for each in backends for alias in (each.name, *each.aliases)
    }


_RESERVED = {name: name for name in AUTOMATIC} | _names_of(_RESERVED_BACKENDS)
_names = _RESERVED | _names_of(BUILT_IN)
_names |= {_spelling(alias): name for name, aliases in STORED_NAMES.items() for alias in aliases}
_backends = {backend.name: backend for backend in BUILT_IN}


def all_backends() -> list[Backend]:
    """Sage's single kernels are left out. They run only when they are named."""
    return [each for each in _backends.values() if each not in sage.NAMED_KERNELS]


def backend_named(name: str) -> Backend:
    return _backends[name]


def _canonical(text: str, origin: str) -> str:
    name = _names.get(_spelling(text))
    if name is None:
        for stored, other in NO_ADAPTER.items():
            if _spelling(stored) == _spelling(text):
                raise UsageError(f"attnsel has no adapter for {stored}{origin}. Use {other!r}.")
        guess = nearest(_spelling(text), _names)
        hint = f" Did you mean {_names[guess]!r}?" if guess else ""
        choices = ", ".join([*AUTOMATIC, *_backends])
        raise UsageError(f"Unknown backend {text.strip()!r}{origin}.{hint} Choose from {choices}.")
    return name


def parse_names(choice: object, origin: str = "") -> tuple[str, ...]:
    """Canonical names from a name, names with commas, an enum member, or a list of those."""
    if isinstance(choice, str) and (choice in _backends or choice in AUTOMATIC):
        return (choice,)
    texts = []
    for item in choice if isinstance(choice, list | tuple) else [choice]:
        if not isinstance(item, str | enum.Enum):
            raise UsageError(
                f"A backend is a name such as 'auto' or a list of names, not {item!r}."
            )
        texts += [item.name] if isinstance(item, enum.Enum) else item.split(",")
    names = [_canonical(text, origin) for text in texts if _spelling(text)]
    if not names:
        raise UsageError(f"No backend is named{origin}. Give one, such as 'auto'.")
    return tuple(dict.fromkeys(names))


def is_blank(text: str) -> bool:
    return not text or not _spelling(text)


def _claim(name: str) -> str:
    """The name under which a user's function goes. A built-in backend of that name gives way."""
    known = _backends.get(_names.get(_spelling(name), ""))
    if known is not None and known.fingerprint:
        return known.name
    if known is not None and _spelling(known.name) == _spelling(name):
        del _backends[known.name]
        for alias in [alias for alias, meaning in _names.items() if meaning == known.name]:
            del _names[alias]
    _names[_spelling(name)] = name
    return name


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
    if _spelling(name) in _RESERVED:
        taken = _RESERVED[_spelling(name)]
        raise UsageError(f"{name!r} already means {taken}; use another, such as 'my_{name}'.")
    if not callable(function):
        raise UsageError(
            f"Backend {name} needs a function with SDPA's signature, not {function!r}."
        )
    if not isinstance(limits, Limits | None):
        raise UsageError(f"limits must be an attnsel.Limits or None, not {limits!r}.")
    name = _claim(name)
    _backends[name] = custom_backend(name, function, limits or Limits(), label or name, exact)
    clear_caches()
