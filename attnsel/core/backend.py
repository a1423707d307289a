"""What a backend is: its names, its needs, and how to load its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from attnsel.advice.causes import explain
from attnsel.advice.installs import advice_for
from attnsel.core.call import Call
from attnsel.core.errors import Rejection
from attnsel.core.limits import Fault, Limits, faults
from attnsel.core.platform import Platform, package

if TYPE_CHECKING:
    import torch

    from attnsel.core.inputs import Inputs, Packed


@dataclass(frozen=True)
class Requirement:
    """An optional package, which works if `module` imports and has `attribute`."""

    distribution: str
    module: str
    attribute: str
    install: str | None = None
    """What to do without it, for a package that `attnsel wheels` does not know."""
    shares_module: bool = False
    """Another distribution ships the same module, so importing it proves nothing."""

    def source(self, platform: Platform) -> str:
        found = package(platform, self.distribution)
        return f"{self.distribution} {found.version}" if found else self.distribution

    def _advice(self, platform: Platform) -> str:
        cuda = platform.runtime if platform.accelerator != "rocm" else None
        return self.install or advice_for(self.distribution, platform.os, platform.torch, cuda)

    def faults(self, platform: Platform) -> Iterator[Fault]:
        found = package(platform, self.distribution)
        if found is None:
            yield "package", f"{self.distribution} is not installed.", self._advice(platform)
        elif found.error is not None:
            reason = f"{found.name} {found.version} is installed but does not load: {found.error}"
            reason = reason.rstrip(".") + "."
            guess = f"It may be built for another torch or CUDA. {self._advice(platform)}"
            yield "package", reason, explain(found.error) or guess


@dataclass(frozen=True)
class Kernel:
    """A function, and what it handles itself. Dispatch adapts a call for the rest."""

    run: Callable[[Inputs], torch.Tensor]
    source: str
    head_dims: Sequence[int] = ()
    """The sizes that it takes, from aligned memory. Empty: any size and any layout."""
    grouped_kv: bool = True
    uneven_causal: bool = True
    """Causal is aligned top-left when the lengths differ."""
    key_padding: bool = False
    """It takes a bool [B or 1, 1, 1, Sk] mask, although it takes no dense one."""
    zeroes_empty_rows: bool = False
    float32: bool = False
    """It computes in float32 or wider, from the tensors as they were before autocast."""
    run_packed: Callable[[Packed], torch.Tensor] | None = None
    plans_lengths: bool = False
    """A length that it has not seen costs far more than a mask does."""


def multiples_of_8(limit: int) -> range:
    return range(8, limit + 1, 8)


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    label: str
    limits: Callable[[Platform, Call], Limits]
    load: Callable[[Platform, Call], Kernel]
    """Called only for a call within the limits. Whatever it raises becomes a rejection."""
    exact: bool = True
    aliases: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    other_faults: Callable[[Platform, Call], Iterable[Fault]] | None = None
    """Replaces the check that every requirement works."""
    fingerprint: str = ""
    """Of a registered function's code. A built-in backend has none."""

    def rejections(self, platform: Platform, call: Call) -> list[Rejection]:
        limits = self.limits(platform, call)
        if not self.exact:
            limits = replace(limits, backward=False)
        found = list(faults(self.name, limits, platform, call))
        if self.other_faults is not None:
            found += self.other_faults(platform, call)
        else:
            found += (fault for each in self.requirements for fault in each.faults(platform))
        return [Rejection(self.name, *fault) for fault in found]
