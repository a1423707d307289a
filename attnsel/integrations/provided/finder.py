"""What surrounds a provided package: its version, its other modules, and errors for the rest."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.metadata
import itertools
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from attnsel.compat import stack
from attnsel.core.advice.target import PROVIDED_BY

Members = Mapping[str, object]


def lacks(name: str) -> str:
    package = name.partition(".")[0]
    return (
        f"attnsel provides {package}'s attention functions, but not {name}. Install the real "
        f"package beside it (see `attnsel wheels {package}`), or stop providing it."
    )


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str, version: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        self._files = {"METADATA": metadata, "top_level.txt": package, "INSTALLER": PROVIDED_BY}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class Versions(importlib.metadata.DistributionFinder):
    """For the front of `sys.meta_path`. Libraries turn a package's branch on by its version."""

    def __init__(self, package: str, version: str) -> None:
        self._package, self._version = package, version

    def find_spec(self, *_: object) -> None:
        """It finds no module."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = context and context.name
        if not name or canonicalize_name(name) == canonicalize_name(self._package):
            yield _Distribution(self._package, self._version)


class OtherModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For the end of `sys.meta_path`, so that a real package's own modules come first."""

    def __init__(self, package: str, modules: Mapping[str, Members]) -> None:
        self._package, self._modules = package, modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(f"{self._package}."):
            return None
        if any(f"{each}.".startswith(f"{name}.") for each in self._modules):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        callers = [x.f_code.co_name for x in itertools.islice(stack.frames(sys._getframe(2)), 4)]
        if callers[0] == "find_spec":  # the program is only asking
            return None
        # `from package import name` drops an error that carries that name, and its message too.
        raise ModuleNotFoundError(lacks(name), name=None if "_handle_fromlist" in callers else name)

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(self._modules.get(module.__name__, {}))
