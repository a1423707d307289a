"""The line that explains a first call's wait."""

from __future__ import annotations

import functools
import logging


@functools.cache
def announce_wait(device_type: str) -> None:
    if device_type == "cuda":
        logging.getLogger("attnsel").warning(
            "attnsel: loading and checking the 8-bit kernels. "
            "This takes a few seconds, and longer when they must be compiled."
        )
