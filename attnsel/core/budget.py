"""`max_error`: the relative L2 error allowed in each head of a lossy call."""

from __future__ import annotations

import math
import string
from numbers import Real

from attnsel.core.errors import UsageError

DEFAULT_MAX_ERROR = 0.05
UNLIMITED = math.inf
"""For attnsel's own trials of a kernel: the error is estimated, and nothing is mended."""
VARIABLE = "ATTNSEL_MAX_ERROR"


def _refusal(name: str, value: object) -> UsageError:
    return UsageError(f"{name} is {value!r}; pass a positive number, such as {DEFAULT_MAX_ERROR}.")


def valid_max_error(value: object) -> float | None:
    """Traceable."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise _refusal("max_error", value)
    if not 0 < float(value) < math.inf:
        raise _refusal("max_error", value)
    return float(value)


def parse_max_error(text: str, where: str) -> float | None:
    """As users type it: 0.03, "0,03" or 3%. None if it is blank."""
    bare = text.strip(string.whitespace + "\"'")
    try:
        number = float(bare.removesuffix("%").replace(",", ".")) if bare else None
        return valid_max_error(number / 100 if number and bare.endswith("%") else number)
    except ValueError:
        raise _refusal(f"max_error in {where}", text) from None
