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
from attnsel.core.platform import Platform

BackendChoice = str | enum.Enum | Sequence[str | enum.Enum]
MaskPromise = bool | Literal["padding"] | None

VARIABLE = "ATTNSEL_BACKEND"
_logger = logging.getLogger("attnsel")


class Policy(NamedTuple):
    names: tuple[str, ...]
    mask: MaskPromise = None

    @property
    def automatic(self) -> bool:
        return all(name in registry.AUTOMATIC for name in self.names)


@functools.cache
def _override(text: str) -> tuple[str, ...]:
    names = registry.parse_names(text, f" in {VARIABLE}")
    _logger.warning("attnsel: %s=%s replaces the program's backend.", VARIABLE, ",".join(names))
    return names


def requested_names(choice: BackendChoice) -> tuple[str, ...]:
    names = registry.parse_names(choice)  # a typo is an error even while it is overridden
    text = os.environ.get(VARIABLE, "")
    return names if registry.is_blank(text) else _override(text)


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
