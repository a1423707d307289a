"""What the user asked for, after the environment has had its say."""

from __future__ import annotations

import enum
import functools
import logging
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from attnsel.adapters import registry, sdpa_flash
from attnsel.core.backend import Backend
from attnsel.core.call import Call
from attnsel.core.errors import UsageError
from attnsel.core.platform import Platform

BackendChoice = str | enum.Enum | Sequence[str | enum.Enum]
MaskPromise = bool | Literal["padding"] | None

VARIABLE = "ATTNSEL_BACKEND"
MEASURE_VARIABLE = "ATTNSEL_MEASURE"
_SWITCH = dict.fromkeys(("", "1", "on", "true", "yes"), True)
_SWITCH |= dict.fromkeys(("0", "off", "false", "no"), False)
_logger = logging.getLogger("attnsel")


class Policy(NamedTuple):
    names: tuple[str, ...]
    mask: MaskPromise = None
    measure: bool = False
    """`auto` and `fast` time their candidates instead of following a fixed order."""

    @property
    def automatic(self) -> bool:
        return all(name in registry.AUTOMATIC for name in self.names)

    @property
    def is_hands_off(self) -> bool:
        """torch's own kernel would satisfy it, with nothing to verify."""
        return self.automatic and self.mask in (None, True)


@functools.cache
def _override(text: str) -> tuple[str, ...]:
    names = registry.parse_names(text, f" in {VARIABLE}")
    _logger.warning("attnsel: %s=%s replaces the program's backend.", VARIABLE, ",".join(names))
    return names


def requested_names(choice: BackendChoice) -> tuple[str, ...]:
    names = registry.parse_names(choice)  # a typo is an error even while it is overridden
    text = os.environ.get(VARIABLE, "")
    return names if registry.is_blank(text) else _override(text)


def _measuring_is_on() -> bool:
    text = os.environ.get(MEASURE_VARIABLE, "")
    setting = text.strip(" \"'").lower()
    if setting not in _SWITCH:
        raise UsageError(f"{MEASURE_VARIABLE} is {text!r}; set it to 0 or 1.")
    return _SWITCH[setting]


def requested_policy(choice: BackendChoice, mask: MaskPromise = None) -> Policy:
    names = requested_names(choice)
    return Policy(names, mask, ("auto" in names or "fast" in names) and _measuring_is_on())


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
