"""NVIDIA cards by the names that people use, and the torch builds that can run each."""

from __future__ import annotations

import re
from typing import NamedTuple

TURING, AMPERE, HOPPER, BLACKWELL = (7, 5), (8, 0), (9, 0), (10, 0)
RTX_50 = (12, 0)
# Workstation cards reuse GeForce's numbers, as in RTX 4000 Ada, so a model's third digit counts.
_MODEL = r"(?:[5-9]0|xx|x0)?(?!\d)"
_NAMES = {
    rf"(?:^|gtx ?)10{_MODEL}": (6, 1),
    rf"(?:^|gtx ?)16{_MODEL}|(?:^|rtx ?)20{_MODEL}|\bt4\b": TURING,
    r"\ba100\b": AMPERE,
    rf"(?:^|rtx ?)30{_MODEL}": (8, 6),
    rf"(?:^|rtx ?)40{_MODEL}|\bl40?s?\b": (8, 9),
    r"\bh[12]00\b": HOPPER,
    r"\bb200\b": BLACKWELL,
    rf"(?:^|rtx ?)50{_MODEL}": RTX_50,
}


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return "{} (sm{}{})".format(self.name, *self.capability)


def capability_of(text: str) -> tuple[int, int] | None:
    """From "8.9", "sm89" or a name such as "RTX 4090"."""
    text = " ".join(re.sub(r"[_-]", " ", text.lower()).split())
    if number := re.fullmatch(r"(\d\d?)[.,](\d)|sm ?(\d\d?)(\d)a?", text):
        return int(number[1] or number[3]), int(number[2] or number[4])
    return next((found for name, found in _NAMES.items() if re.search(name, text)), None)


def cuda_for(card: Card) -> str:
    """The CUDA to choose among torch's builds. Its 12.8 and later dropped the oldest cards."""
    if card.capability < TURING:
        return "CUDA 12.6"
    return "CUDA 12.8 or later" if card.capability >= BLACKWELL else "any CUDA"


def runs_on(card: Card, cuda: str) -> bool:
    version = tuple(map(int, re.findall(r"\d+", cuda)[:2]))
    if card.capability < TURING:
        return version < (13, 0)
    return card.capability < BLACKWELL or version >= (12, 8)
