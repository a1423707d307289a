"""The prebuilt wheels that their publishers list."""

from __future__ import annotations

import functools
import gzip
from importlib import resources
from typing import NamedTuple

DATA_FILE = "wheels.tsv.gz"
OFFICIAL = "Dao-AILab"


class Wheel(NamedTuple):
    package: str
    version: str
    torch: str
    """"2.8" for any patch, "2.8.0" for that one, or ">=2.10.0"."""
    cuda: str
    """"12.8", or a bare major version."""
    tag: str
    """Interpreter, ABI and platform, as in the file's name."""
    cxx11abi: str
    """"TRUE", "FALSE", or "" where the name does not say."""
    publisher: str
    url: str

    @property
    def home(self) -> str:
        """The start of the link: its publisher's repository."""
        return "/".join(self.url.split("/")[:5])


class Catalogue(NamedTuple):
    listed: str
    """When the lists were read, in words."""
    wheels: tuple[Wheel, ...]

    def to_bytes(self) -> bytes:
        lines = [self.listed, *("\t".join(wheel) for wheel in sorted(set(self.wheels)))]
        return gzip.compress("\n".join(lines).encode(), mtime=0)


def from_bytes(data: bytes) -> Catalogue:
    listed, *rows = gzip.decompress(data).decode().splitlines()
    return Catalogue(listed, tuple(Wheel(*row.split("\t")) for row in rows))


@functools.cache
def shipped() -> Catalogue:
    return from_bytes(resources.files("attnsel.core.advice").joinpath(DATA_FILE).read_bytes())
