"""A candidate's trial on small seeded inputs, and what a new length costs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnsel.adapters import chunks
from attnsel.core import mask_reading, timing
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch.measured.candidates import Candidate

_QUERIES, _KEYS = 137, 203  # ragged for every tile size
_fresh_lengths = itertools.count(_QUERIES + 2, 2)
_LEAST_PLANNING = 0.003  # seconds; less is noise


class WrongResultError(Exception):
    pass


class Form(NamedTuple):
    """What a trial has in common with the real call."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    grouped: bool
    causal: bool
    training: bool
    mask: str
    """"none", "padding" that was read, "unread padding", "dense" or "learned"."""


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float, part: str) -> None:
    distance = float((actual.to(expected.device).to(expected.dtype) - expected).norm())
    size = float(expected.norm())
    if not distance <= limit * size + 1e-6:
        raise WrongResultError(f"its {part} had a relative error of {distance / (size or 1):.2g}")


def results(
    run: Callable[[Inputs], torch.Tensor], inputs: Inputs, training: bool
) -> list[torch.Tensor]:
    """The output, and in training the gradients. The caller's tensors get none."""
    learned = inputs.mask is not None and inputs.mask.requires_grad
    with torch.set_grad_enabled(training):
        leaves = [x.detach().requires_grad_(training) for x in inputs[: 3 + learned]]  # type: ignore[union-attr]
        output = run(Inputs._make((*leaves, *inputs[len(leaves) :])))
        gradients = torch.autograd.grad(output, leaves, output.detach()) if training else ()
    return [output.detach(), *gradients]


def _seeded_inputs(form: Form, way: str, queries: int) -> Inputs:
    """On the CPU, with its mask in full."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(form.dtype)

    sizes = [(queries, 2, form.head_dim), (_KEYS, 2 - form.grouped, form.head_dim)]
    query, key, value = (
        draw(2, *size).transpose(1, 2) for size in (*sizes, (*sizes[1][:2], form.value_dim))
    )
    mask = None
    if form.mask in ("dense", "learned"):
        mask = draw(2, 1, queries, _KEYS).requires_grad_(form.mask == "learned")
    elif form.mask != "none":
        mask = draw(1 if way == "split" else 2, 1, 1, _KEYS) > -0.5
    return Inputs(query, key, value, mask, 0.0, form.causal, 0.7 * form.head_dim**-0.5)


def _runner(candidate: Candidate, form: Form, inputs: Inputs) -> Callable[[], list[torch.Tensor]]:
    moved = (None if x is None else x.to(form.device) for x in inputs[:4])
    inputs, reading = Inputs._make((*moved, *inputs[4:])), Reading("dense")
    if inputs.mask is not None and form.mask == "padding":
        summary = mask_reading.summarise(inputs.mask).cpu()
        reading = mask_reading.interpret(summary, inputs.mask, inputs.query.shape[2], _KEYS)
        inputs = inputs._replace(mask=None)
    run = functools.partial(candidate.run, reading=reading)
    return functools.partial(results, run, inputs, form.training)


def _reference(inputs: Inputs) -> torch.Tensor:
    return chunks.run_rows(inputs.to(torch.float64), range(inputs.query.shape[2]))


@functools.lru_cache(maxsize=1024)  # a failure raises, and so is tried again
def prove(candidate: Candidate, form: Form) -> None:
    inputs = _seeded_inputs(form, candidate.way, _QUERIES)
    before = [x.clone() for x in inputs[:3]]
    expected = results(_reference, inputs, form.training)
    inputs = inputs.with_tensors(*(x.to(form.device) for x in inputs[:3]))
    actual = _runner(candidate, form, inputs)()
    exact_limit = 0.015 if form.dtype.itemsize == 2 else 0.003
    parts = ("output", "query gradient", "key gradient", "value gradient", "mask gradient")
    for part, got, wanted in zip(parts, actual, expected, strict=False):
        require_close(got, wanted.double(), exact_limit if candidate.backend.exact else 0.08, part)
    if not all(torch.equal(x.cpu(), y) for x, y in zip(inputs[:3], before, strict=True)):
        raise WrongResultError("it changed its inputs")


@functools.lru_cache(maxsize=1024)
def planning_seconds(candidate: Candidate, form: Form) -> float:
    """How much longer the first call at a length takes than the second."""
    if not candidate.kernel.plans_lengths:
        return 0.0
    run = _runner(candidate, form, _seeded_inputs(form, candidate.way, next(_fresh_lengths)))
    first, second = (timing.seconds_per_call(run, 1, form.device) for _ in range(2))
    return first - second if first - second > _LEAST_PLANNING else 0.0
