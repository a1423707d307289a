"""The machine that a wheel is wanted for."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import platform as host
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.version import InvalidVersion, Version

from attnsel.core.advice.cards import Card

# Checked when attnsel runs. As a requirement, it would have pip replace an older CUDA torch.
_OLDEST_TORCH = "2.7"
_ALSO_PUBLISHED_AS = {"triton": ("triton-windows", "pytorch-triton")}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_ASSUMED_GLIBC = 35  # of a Linux machine that is only described: Ubuntu 22.04's
PROVIDED_BY = "attnsel.provide"
OS_NAMES = {"windows": "Windows", "linux": "Linux", "darwin": "macOS"}


def this_os() -> str:
    return host.system().lower()


def this_python() -> str:
    free_threaded = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"{sys.version_info.major}.{sys.version_info.minor}{free_threaded}"


def architecture(name: str) -> str:
    return _ARCHITECTURES.get(name.lower(), name.lower())


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def too_old(torch: Version | None) -> str | None:
    if torch is None or torch.release >= Version(_OLDEST_TORCH).release:
        return None
    return (
        f"attnsel needs torch {_OLDEST_TORCH} or later, and this is {torch}. "
        "Upgrade it with the command on PyTorch's Get Started page."
    )


def real_versions(name: str) -> list[str]:
    """Of the distributions of that name, without the one that `provide` declares."""
    found = importlib.metadata.distributions(name=name)
    return [each.version for each in found if each.read_text("INSTALLER") != PROVIDED_BY]


@functools.cache
def installed_version(distribution: str) -> str | None:
    names = (distribution, *_ALSO_PUBLISHED_AS.get(distribution, ()))
    return next((version for name in names for version in real_versions(name)), None)


def installed_torch() -> tuple[Version | None, str | None]:
    """Its version and its CUDA, read without importing it, since it may not load."""
    try:
        spec = importlib.util.find_spec("torch")
        text = Path(str(spec and spec.origin)).with_name("version.py").read_text("utf-8")
    except (OSError, ValueError):
        return None, None
    fields = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"]*)['"]""", text, re.MULTILINE))
    return parse_version(fields.get("__version__", "")), fields.get("cuda")


@dataclass(frozen=True)
class Target:
    os: str
    python: str
    """"3.12", or "3.13t" for a free-threaded one."""
    torch: Version
    cuda: str | None
    arch: str = "x86_64"
    cxx11abi: bool = True
    card: Card | None = None
    """None if it is not known."""

    @property
    def is_rocm(self) -> bool:
        return "rocm" in (self.torch.local or "")

    def is_before(self, capability: tuple[int, int]) -> bool:
        return self.card is not None and self.card.capability < capability

    @property
    def is_this_interpreter(self) -> bool:
        here = (this_os(), this_python(), architecture(host.machine()))
        return (self.os, self.python, self.arch) == here

    def _platforms(self) -> list[str]:
        if self.os == "windows":
            return ["win_amd64" if self.arch == "x86_64" else "win_arm64"]
        glibcs = (f"manylinux_2_{minor}" for minor in range(_ASSUMED_GLIBC + 1))
        kinds = ("linux", "manylinux2014", *glibcs) if self.os == "linux" else (self.os,)
        return [f"{kind}_{self.arch}" for kind in kinds]

    @functools.cached_property
    def supported_tags(self) -> frozenset[tags.Tag]:
        if self.is_this_interpreter:
            return frozenset(tags.sys_tags())
        version = tuple(map(int, self.python.rstrip("t").split(".")))
        abi = f"cp{self.python.replace('.', '')}"
        found = tags.cpython_tags(version, [abi], self._platforms())
        return frozenset(tag for tag in found if not (abi.endswith("t") and tag.abi == "abi3"))

    def __str__(self) -> str:
        build = f"CUDA {self.cuda}" if self.cuda else "ROCm" if self.is_rocm else "no CUDA"
        system = f"{OS_NAMES.get(self.os, self.os)} {self.arch}"
        return f"{system}, Python {self.python}, torch {self.torch.public}, {build}"
