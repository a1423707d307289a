"""What goes into an attention call, what comes out, and the functions in between."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnsel.core.spec import CallSpec

_NO_WEIGHT = 1e30  # a log-sum-exp under which every weight is zero
# In `Options.applied`: the mask's values have been read; the mask is attnsel's, not the model's.
READ, SPLIT = "read", "split"
EXAMPLE = "example"  # the call stands for one in a compiled graph
Window = tuple[int, int]
"""The keys seen to the left and right of the bottom-right diagonal, as in flash-attn. -1: all."""


class Options(NamedTuple):
    """All of a call that is not a tensor. The first four are SDPA's. A plan has them bound."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    return_lse: bool = False
    exact: bool = False
    """The model forbids a lossy backend for this call."""
    max_error: float | None = None
    """Named at the call. It is in the call's policy by the time of planning."""
    window: Window | None = None
    ring: str = ""
    """The name of the process group whose other ranks hold the rest of the keys."""
    ring_is_uneven: bool = False
    # Dispatch sets the rest.
    keeps_lse: bool = False
    """Compiled code keeps the log-sum-exp for the backward, if the kernel gives one."""
    applied: tuple[str, ...] = ()
    """The outer transforms that this call has come through."""
    reshaped: bool = False

    def after(self, transform: str) -> Options:
        return self._replace(applied=(*self.applied, transform))


class Structure:
    """Masking that is not a tensor: `masks.Runs`, or the offsets of a varlen call."""

    form: Hashable
    """All of it that a plan may depend on."""


@dataclass(slots=True)
class Measured:
    """What is known about one lossy call. Its tensors stay on the device."""

    verdicts: torch.Tensor | None = None
    """Float32 [heads, 2]: each head's estimated error after mending, and 1 if it was redone."""
    densities: torch.Tensor | None = None
    """Of a sparse kernel's blocks."""
    on_backward: Callable[[torch.Tensor], None] | None = None
    """Dispatch sets this, to get the verdicts on the gradients."""


@dataclass(slots=True)
class Result:
    out: torch.Tensor  # [B, H, Sq, Dv]
    lse: torch.Tensor | None = None
    """If it was asked for: each row's log-sum-exp, float32 [B, H, Sq], without a gradient."""
    state: Sequence[torch.Tensor] = ()
    """What a kernel's forward leaves for its backward, such as the seed of its dropout."""
    measured: Measured | None = None

    def with_out(self, out: torch.Tensor) -> Result:
        return Result(out, self.lse, measured=self.measured)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Result:
        """`function` acts on the first three dims, which the output and the log-sum-exp share."""
        lse = None if self.lse is None else function(self.lse)
        return Result(function(self.out), lse, measured=self.measured)

    def reshaped(self, shape: Sequence[int]) -> Result:
        if self.out.shape == shape:
            return self
        lse = None if self.lse is None else self.lse.reshape(shape[:-1])
        return Result(self.out.reshape(shape), lse, measured=self.measured)

    def packed_lse(self) -> torch.Tensor:
        assert self.lse is not None
        return self.lse.clone(memory_format=torch.contiguous_format)

    def only_rows(self, rows: torch.Tensor) -> Result:
        """For a backward in which only `rows`, a bool [..., Sq, 1], have any weights."""
        assert self.lse is not None
        return Result(self.out, torch.where(rows[..., 0], self.lse, _NO_WEIGHT))


@dataclass(slots=True)
class Call:
    """The tensors of one call, with SDPA's meaning. A kernel gets them with four dims."""

    query: torch.Tensor  # [B, H, Sq, D]
    key: torch.Tensor  # [B, Hkv, Sk, D]
    value: torch.Tensor  # [B, Hkv, Sk, Dv]
    mask: torch.Tensor | None = None
    structure: Structure | None = None
    kept: Result | None = None
    """An earlier run's result, with its log-sum-exp, so that a backward needs no new forward.

    A transform rewrites it for the call that it hands on, or drops it, which costs only time.
    """

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and (
            self.query.requires_grad
            or self.key.requires_grad
            or self.value.requires_grad
            or (self.mask is not None and self.mask.requires_grad)
        )

    def with_tensors(self, *tensors: torch.Tensor, kept: Result | None = None) -> Call:
        query, key, value = tensors
        return Call(query, key, value, self.mask, self.structure, kept)

    def with_mask(self, mask: torch.Tensor | None, kept: Result | None = None) -> Call:
        return Call(self.query, self.key, self.value, mask, None, kept)

    def sequence_major(self) -> list[torch.Tensor]:
        """[B, S, H, D] views, which most packages take."""
        return [x.transpose(1, 2) for x in self.tensors]


Gradients = Sequence[torch.Tensor | None]
Run = Callable[[Call], Result]
Bind = Callable[[CallSpec], Run]
Transform = Callable[[Bind, CallSpec], Run]
"""An exact rewrite. While planning, it binds the rest of the plan for the calls that it makes."""
RunPart = Callable[[Call, Options], Result]
"""For an outer transform, whose parts are known only when it runs and have plans of their own."""


class Passes(NamedTuple):
    """A kernel with its options bound."""

    forward: Run
    backward: Callable[[Call, Result, torch.Tensor], Gradients] | None = None
    """From the forward's call and result, and the output's gradient: dq, dk and dv.

    Without it, autograd follows the forward. The result's state is empty if it was `kept`.
    """


def forward_only(function: Callable[[CallSpec, Call], Result]) -> Callable[[CallSpec], Passes]:
    """Binds a kernel that has no backward to call by itself."""
    return lambda spec: Passes(functools.partial(function, spec))


def on_each_call(function: Callable[[Run, Call], Result]) -> Transform:
    """A transform that changes no option, and nothing that a kernel records."""

    @functools.wraps(function)
    def transform(bind: Bind, spec: CallSpec) -> Run:
        return functools.partial(function, bind(spec))

    return transform


def joined(parts: Sequence[Result], dim: int) -> Result:
    """The results of a call that was split along the batch, the heads or the queries."""
    if len(parts) == 1:
        return parts[0]
    # Joined as [B, S, H, D], so that merging the heads needs no other copy.
    out = torch.cat([part.out.transpose(1, 2) for part in parts], (0, 2, 1)[dim]).transpose(1, 2)
    lses = [part.lse for part in parts if part.lse is not None]
    return Result(out, torch.cat(lses, dim) if len(lses) == len(parts) else None)
