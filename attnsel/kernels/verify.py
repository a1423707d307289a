"""Choosing the fastest variant of a kernel that compiles, and is right, on this device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from attnsel.compat import state
from attnsel.core.advice.messages import one_line
from attnsel.core.limits import LOSSY_TOLERANCE
from attnsel.core.sparse import Sparse
from attnsel.core.tensors import relative_error
from attnsel.kernels.backward.variants import BackwardVariant, variants_after
from attnsel.kernels.forward import variants
from attnsel.kernels.forward.variants import Variant
from attnsel.kernels.program import Launcher, run_once
from attnsel.kernels.scheme import ValueFormat
from attnsel.masks.convert import additive, from_edges

_Variant = TypeVar("_Variant", Variant, BackwardVariant)
Verdict = tuple[_Variant | None, tuple[str, ...]]
"""The variant, if any is sound, and why not the faster ones."""


class KernelKey(NamedTuple):
    """Everything that a kernel is compiled for."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    values: ValueFormat
    causal: bool
    mask: torch.dtype | None
    """That of its kind, as `masking` lists them."""
    lse: bool = False


def trial_edges(queries: int, keys: int) -> torch.Tensor:
    """With whole tiles, hidden ones, and rows that see nothing of a tile that others see."""
    rows = torch.arange(queries, dtype=torch.int32, device="cpu")[:, None]
    early, late = (
        rows.new_tensor(x) for x in ([0, 140, *[keys] * 4], [0, 128, 140, 150, 170, keys])
    )
    return torch.where(rows < 100, early, late + rows // 2 * (late == 170))[None, None]


def _trial_mask(dtype: torch.dtype | None) -> torch.Tensor | None:
    keys = torch.arange(333, device="cpu").view(1, 1, 1, -1)
    if dtype == torch.int32:
        return trial_edges(200, 333)
    if dtype == torch.bool:
        return keys % 5 != 2
    return None if dtype is None else ((keys % 3 - 1) * (keys >= 128)).to(dtype)


class _Trial:
    """A small seeded call, on the CPU."""

    def __init__(self, kernel_key: KernelKey) -> None:
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self.tensors = [
            draw(1, 2, length, kernel_key.head_dim, device="cpu").to(kernel_key.dtype)
            for length in (200, 333, 333)
        ]
        self.imbalance = 16.0 ** (torch.arange(kernel_key.head_dim, device="cpu") == 3)
        self.tensors[0] /= self.imbalance
        self.tensors[1] *= self.imbalance
        self.mask = _trial_mask(kernel_key.mask)
        self.key, self.scale = kernel_key, kernel_key.head_dim**-0.5

    def scores(self) -> torch.Tensor:
        scores: torch.Tensor = self.tensors[0].double() @ self.tensors[1].double().mT * self.scale
        if self.mask is not None:
            scores += additive(from_edges(self.mask, 333), scores.dtype)
        if self.key.causal:
            scores.masked_fill_(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        return scores

    def expected(self) -> torch.Tensor:
        return self.scores().softmax(3) @ self.tensors[2].double()

    def run(self, launcher: Launcher, *more: torch.Tensor, **options: Any) -> list[torch.Tensor]:
        inputs = (*self.tensors, self.mask, *more)
        moved = (None if x is None else x.to(self.key.device) for x in inputs)
        return run_once(functools.partial(launcher, scale=self.scale, **options), *moved)


def _forward_errors(variant: Variant, trial: _Trial) -> list[float]:
    output, *lse = trial.run(variant.forward, causal=trial.key.causal, lse=trial.key.lse)
    # A log-sum-exp's difference is the relative error of the row's sum.
    gaps = [(x.cpu() - trial.scores().logsumexp(3)).square().mean().sqrt() for x in lse]
    return [relative_error(output, trial.expected()), *map(float, gaps)]


def _backward_errors(variant: BackwardVariant, trial: _Trial) -> list[float]:
    gradient, causal = trial.tensors[2][:, :, :200].flip(3), trial.key.causal
    results = trial.run(variant.after.forward, causal=causal, lse=True)
    found = trial.run(variant.backward, *results, gradient, causal=causal)
    query, key, value, gradient = (x.double() for x in (*trial.tensors, gradient))
    weights, of_weights = trial.scores().softmax(3), gradient @ value.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdim=True)) * trial.scale
    expected = (of_scores @ key, of_scores.mT @ query, weights.mT @ gradient)
    return list(map(relative_error, found, expected))


def _sparse_errors(variant: Variant, trial: _Trial) -> list[float]:
    """With every tile run; and with tokens of two kinds, which summaries stand in for well."""
    from attnsel.kernels.sparse import call

    (_, key, value), errors = trial.tensors, []
    key = key / trial.imbalance.to(key)
    kinds = torch.arange(key.shape[2], device="cpu") % 2
    alike = [key, key[:, :, kinds] / 4, value[:, :, kinds] + value]
    for tensors, density in ((trial.tensors, 1), (alike, 0.1)):
        trial.tensors = tensors
        output, _ = trial.run(call.attend, variant=variant, options=Sparse(density=density))
        errors.append(relative_error(output, trial.expected()))
    return errors


def _first_sound(
    choices: Sequence[_Variant],
    errors_of: Callable[[_Variant, _Trial], list[float]],
    kernel_key: KernelKey,
) -> Verdict[_Variant]:
    if state.is_capturing(kernel_key.device):
        raise RuntimeError("attnsel: run this call once before capturing it in a CUDA graph.")
    failures = []
    for choice in choices:
        try:
            errors = errors_of(choice, _Trial(kernel_key))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            failures.append(f"the {choice.name} failed with {one_line(failure)}")
            continue
        error = next((each for each in errors if not each < LOSSY_TOLERANCE), None)
        if error is None:
            return choice, tuple(failures)
        failures.append(f"the {choice.name} had a relative error of {error:.2f} against float64")
    return None, tuple(failures)


@functools.cache
def forward_variant(kernel_key: KernelKey) -> Verdict[Variant]:
    gpu = variants.gpu_of(kernel_key.device)
    choices = variants.variants(gpu, kernel_key.head_dim, kernel_key.values)
    return _first_sound(choices, _forward_errors, kernel_key)


@functools.cache
def backward_variant(kernel_key: KernelKey, deterministic: bool) -> Verdict[BackwardVariant]:
    gpu = variants.gpu_of(kernel_key.device)
    forwards = variants.variants(gpu, kernel_key.head_dim, kernel_key.values)
    if not any(variants_after(each, deterministic) for each in forwards):
        return None, ()  # and nothing is compiled
    forward, failures = forward_variant(kernel_key)
    choices = [] if forward is None else variants_after(forward, deterministic)
    variant, more = _first_sound(choices, _backward_errors, kernel_key)
    return variant, failures + more


@functools.cache
def sparse_variant(kernel_key: KernelKey, precise: bool) -> Verdict[Variant]:
    from attnsel.kernels.sparse import call

    choices = call.choices(variants.gpu_of(kernel_key.device), kernel_key.head_dim, precise)
    return _first_sound(choices, _sparse_errors, kernel_key)
