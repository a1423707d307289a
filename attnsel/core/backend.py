"""What a backend is: its names, its needs, and how to load its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Literal

from attnsel.core.advice.cards import Card
from attnsel.core.advice.causes import explain_package
from attnsel.core.advice.installs import advice_for
from attnsel.core.budget import DEFAULT_MAX_ERROR, UNLIMITED
from attnsel.core.errors import Rejection
from attnsel.core.limits import Limits, Reason, reasons_against
from attnsel.core.platform import Platform, package
from attnsel.core.spec import CallSpec, dtype_name

if TYPE_CHECKING:
    from attnsel.core.call import Passes, Transform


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
        card = Card(*astuple(platform.gpus[0])) if platform.accelerator == "cuda" else None
        where = (platform.os, platform.torch, cuda, card)
        return self.install or advice_for(self.distribution, *where)

    def reasons(self, platform: Platform) -> Iterator[Reason]:
        found = package(platform, self.distribution)
        if found is None:
            yield "package", f"{self.distribution} is not installed.", self._advice(platform)
        elif found.error is not None:
            reason = f"{found.name} {found.version} is installed but does not load: {found.error}"
            reason = reason.rstrip(".") + "."
            versions = (found.version, platform.torch, platform.runtime)
            yield "package", reason, explain_package(found.error, *versions)


@dataclass(frozen=True)
class Kernel:
    """A forward, perhaps a backward, and what they handle. A plan's transforms do the rest."""

    bind: Callable[[CallSpec], Passes]
    source: str
    """Where it comes from, with a package's version."""
    head_dims: Sequence[int] = ()
    """The sizes that it takes, the same for q, k and v. Empty: any."""
    detail: str = ""
    """What the report adds to `source`."""
    tags: tuple[str, ...] = ()
    """Its names in the table of known faults."""
    bind_varlen: Callable[[CallSpec], Passes] | None = None
    """For [1, H, tokens, D] tensors with `Segments`."""
    mask_format: Transform | None = None
    """Converts a mask for both passes."""
    aligned: bool = True
    """Its rows must start on 16-byte boundaries, in tensors that are not broadcast."""
    grouped_kv: bool = True
    uneven_causal: bool = True
    """Causal is aligned top-left when the lengths differ."""
    zeroes_empty_rows: bool = False
    wide_bias: bool = False
    """It takes a float mask in another dtype than the query's."""
    float32: bool = False
    """It computes in float32 or wider, from the tensors as they were before autocast."""
    plans_lengths: bool = False
    """It takes about 100 ms to prepare each sequence length that it has not seen."""
    layout: Literal["query", "sequence-major", "contiguous", "unknown"] = "unknown"
    """The order of its output's dims in memory."""
    calls_sdpa: bool = True
    """It may call torch's public SDPA, which must then not be intercepted again."""
    in_graph: bool = False
    """A compiled graph can hold it, also in a CUDA graph."""
    recorded: bool = False
    """It replays launches that were recorded for one layout, and is an op for any tracer."""
    balances: bool = False
    """It balances q's and k's channels before it rounds them."""
    skips_tiles: bool = False
    """So its error differs much from row to row."""
    second_derivatives: Literal["yes", "raises", "wrong"] = "wrong"
    """What differentiating its backward does."""


def multiples_of_8(limit: int) -> range:
    return range(8, limit + 1, 8)


def usual_budget(spec: CallSpec) -> float:
    """The calls that a `Sparse` leaves dense are not less accurate than it asks."""
    return min(
        spec.max_error or DEFAULT_MAX_ERROR, spec.sparse.max_error if spec.sparse else UNLIMITED
    )


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    label: str
    limits: Callable[[Platform, CallSpec], Limits]
    load: Callable[[Platform, CallSpec], Kernel]
    """Called only for a call within the limits. Whatever it raises becomes a rejection."""
    exact: bool = True
    usual_error: Callable[[Platform], float] = lambda platform: 0.0
    """On Gaussian inputs. `fast` passes it over under a smaller budget."""
    max_error: Callable[[CallSpec], float | None] = usual_budget
    """The budget of a lossy backend's call, or None to leave it unchecked."""
    trains_lossily: bool = False
    """It has a backward although it is not exact. Of the automatic names, `fast_train` times it."""
    requirements: tuple[Requirement, ...] = ()
    other_reasons: Callable[[Platform, CallSpec], Iterable[Reason]] | None = None
    """Replaces the check that every requirement works."""
    key_mask: bool = False
    """It takes a bool [B or 1, 1, 1, Sk] mask unread, although it takes no dense one."""
    key_bias: bool = False
    """It takes such a mask of floats too, and gives it no gradient."""
    takes_edges: bool = False
    """It takes a mask's edges, and skips the hidden tiles."""
    for_block: Callable[[Platform, CallSpec], Backend | None] = lambda platform, spec: None
    """Another backend, for a block of a mask that does not suit this one."""
    returns_lse: bool = False
    traceable: bool = True
    """A tracer or a torch.func transform can follow it."""
    composite: bool = False
    """It can run on ordinary torch ops, which have every kind of derivative."""
    switch: str = ""
    """The field of `Switches` with which users keep `auto` from choosing it."""
    competes: Literal[
        "everywhere", "on GPUs", "off NVIDIA GPUs", "on long calls with blocks", "never"
    ] = "on GPUs"
    """Where `auto` and `fast` time it."""
    slower_than: Callable[[Platform], tuple[Backend, ...]] = lambda platform: ()
    """It is not compiled and timed where one of these is a candidate."""
    alternatives: tuple[Backend, ...] = ()
    """Other kernels under the same name, which run only where they are timed to be faster."""
    variant: str = ""
    """What the timings add to an alternative's name."""
    fingerprint: str = ""
    """Of a registered function's code. A built-in backend has none."""

    def rejections(self, platform: Platform, spec: CallSpec) -> list[Rejection]:
        limits = self.limits(platform, spec)
        if not (self.exact or self.trains_lossily):
            limits = replace(limits, backward=False)
        is_edges = spec.mask is not None and dtype_name(spec.mask.dtype) == "int32"
        is_tiled = self.takes_edges and (is_edges or (spec.blocks and spec.blocks.has_edges))
        if is_tiled or (self.key_bias and spec.has_key_bias):
            limits = replace(limits, dense_mask=True, mask_gradient=False)
        found = list(reasons_against(self.name, limits, platform, spec))
        if spec.return_lse and not self.returns_lse:
            fix = f'Give such calls a fallback: ["{self.name}", "sdpa"].'
            found.append(("lse", f"the log-sum-exp is asked for; {self.name} returns none.", fix))
        if self.other_reasons is not None:
            found += self.other_reasons(platform, spec)
        else:
            found += (reason for each in self.requirements for reason in each.reasons(platform))
        return [Rejection(self.name, *reason) for reason in found]
