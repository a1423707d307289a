"""`keep_outputs`: where a checkpointed call's output waits for the recompute."""

from __future__ import annotations

import string
from typing import Literal

from attnsel.core.errors import UsageError

KeepOutputs = Literal["auto", "device", "host", False]
VARIABLE = "ATTNSEL_KEEP_OUTPUTS"
_MEANINGS: dict[str, KeepOutputs] = {"auto": "auto", "device": "device", "host": "host"}
_MEANINGS |= dict.fromkeys(("false", "off", "no", "none", "0"), False)


def parse_keep_outputs(value: object, where: str = "") -> KeepOutputs | None:
    """None for blank text."""
    word = str(value).strip(string.whitespace + "\"'").lower()
    if word and word not in _MEANINGS:
        raise UsageError(f"keep_outputs{where} is {value!r}; pass auto, device, host or False.")
    return _MEANINGS.get(word)
