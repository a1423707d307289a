"""What the user asked for, after the environment has had its say."""

from __future__ import annotations

import enum
import functools
import logging
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

from attnsel.adapters import registry, sdpa_flash
from attnsel.core.backend import Backend
from attnsel.core.call import Call
from attnsel.core.errors import UsageError
from attnsel.core.platform import Platform

BackendChoice = str | enum.Enum | Sequence[str | enum.Enum]
MaskPromise = bool | Literal["padding"] | None
OnNonFinite = Literal["retry", "raise"] | None

VARIABLE = "ATTNSEL_BACKEND"
MEASURE_VARIABLE = "ATTNSEL_MEASURE"
_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True)
_SWITCH |= dict.fromkeys(("0", "off", "false", "no"), False)
NONFINITE_VARIABLE = "ATTNSEL_ON_NONFINITE"
_REACTIONS: dict[str, OnNonFinite] = {"retry": "retry", "raise": "raise", "none": None, "off": None}
_T = TypeVar("_T")
_logger = logging.getLogger("attnsel")


class Policy(NamedTuple):
    names: tuple[str, ...]
    mask: MaskPromise = None
    measure: bool = False
    """`auto` and `fast` time their candidates instead of following a fixed order."""
    on_nonfinite: OnNonFinite = None

    @property
    def automatic(self) -> bool:
        return all(name in registry.AUTOMATIC for name in self.names)

    @property
    def is_hands_off(self) -> bool:
        """torch's own kernel would satisfy it, with nothing to verify."""
        return self.automatic and self.mask in (None, True) and self.on_nonfinite is None


@functools.cache
def announce(variable: str, value: str, option: str) -> None:
    _logger.warning("attnsel: %s=%s replaces the program's %s.", variable, value, option)


@functools.cache
def _override(text: str) -> tuple[str, ...]:
    names = registry.parse_names(text, f" in {VARIABLE}")
    announce(VARIABLE, ",".join(names), "backend")
    return names


def requested_names(choice: BackendChoice) -> tuple[str, ...]:
    names = registry.parse_names(choice)  # a typo is an error even while it is overridden
    text = os.environ.get(VARIABLE, "")
    return names if registry.is_blank(text) else _override(text)


def _setting(variable: str, meanings: dict[str, _T], default: _T, choices: str) -> _T:
    text = os.environ.get(variable, "")
    setting = text.strip(" \"'").lower()
    if setting and setting not in meanings:
        raise UsageError(f"{variable} is {text!r}; set it to {choices}.")
    return meanings.get(setting, default)


def _requested_reaction(on_nonfinite: OnNonFinite) -> OnNonFinite:
    if on_nonfinite not in (None, "retry", "raise"):
        raise UsageError(f"on_nonfinite is {on_nonfinite!r}; pass 'retry', 'raise' or None.")
    reaction = _setting(NONFINITE_VARIABLE, _REACTIONS, on_nonfinite, "retry, raise or none")
    if reaction != on_nonfinite:
        announce(NONFINITE_VARIABLE, reaction or "none", "on_nonfinite")
    return reaction


def with_names(policy: Policy, names: tuple[str, ...]) -> Policy:
    automatic = "auto" in names or "fast" in names
    measure = automatic and _setting(MEASURE_VARIABLE, _SWITCH, True, "0 or 1")
    return Policy(names, policy.mask, measure, policy.on_nonfinite)


def requested_policy(
    choice: BackendChoice, mask: MaskPromise = None, on_nonfinite: OnNonFinite = None
) -> Policy:
    options = Policy((), mask, False, _requested_reaction(on_nonfinite))
    return with_names(options, requested_names(choice))


def _automatic_order(name: str, platform: Platform, call: Call) -> list[str]:
    lossy = ["int8_fp8", "int8"] if name == "fast" and call.long and platform.gpus else []
    if sdpa_flash.is_built_in(platform):
        return [*lossy, "sdpa"]
    # Such a torch, as on Windows, would settle for its slowest fused kernel.
    return [*lossy, *(["flash"] if call.mask == "none" else []), "cudnn", "sdpa"]


def candidates(names: tuple[str, ...], platform: Platform, call: Call) -> list[Backend]:
    """The backends to try, in order."""
    expanded: list[str] = []
    for name in names:
        expanded += _automatic_order(name, platform, call) if name in registry.AUTOMATIC else [name]
    return [registry.backend_named(name) for name in dict.fromkeys(expanded)]
