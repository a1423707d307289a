"""Checking a kernel against float64: on small seeded inputs, and on rows of a real call."""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.adapters import sdpa_math
from attnsel.adapters.transforms import split
from attnsel.core.cache import BoundedCache
from attnsel.core.request import Request, Result, Run
from attnsel.core.spec import CallSpec
from attnsel.masks import convert
from attnsel.masks.classify import with_mask_read
from attnsel.masks.types import Dense, KeyMask, Padding
from attnsel.planning import pipeline
from attnsel.planning.candidates import Candidate
from attnsel.planning.describe import compute_dtype, describe

_QUERIES, _KEYS = 137, 203  # ragged for every tile size
_KEY_ELEMENTS_AT_ONCE = 2**22
_proven: BoundedCache[object, bool] = BoundedCache(1024)


class WrongResultError(Exception):
    pass


def spaced_rows(request: Request, count: int) -> torch.Tensor:
    length = request.query.shape[2]
    rows = torch.linspace(0, length - 1, min(length, count), dtype=torch.float64, device="cpu")
    return rows.round().long().to(request.query.device)


def only_rows(request: Request, rows: torch.Tensor) -> Request:
    """The call for these queries alone, with all its masking in one dense mask."""

    def pick(x: torch.Tensor) -> torch.Tensor:
        return x if x.shape[2] == 1 else x[:, :, rows]

    mask = None if request.mask is None else pick(request.mask.tensor)
    if mask is not None and isinstance(request.mask, Padding):
        ordinary, first_only = request.mask.row_kinds
        mask = mask & pick(ordinary)
        if first_only is not None:
            mask[..., :1] |= pick(first_only)
    if request.is_causal:
        mask = convert.with_causal(mask, rows, request.key)
    dense = None if mask is None else Dense(mask)
    return Request(
        request.query[:, :, rows], request.key, request.value, dense, scale=request.scale
    )


def reference(request: Request) -> torch.Tensor:
    """The result of `only_rows` in float64, a few heads at a time. It is differentiable."""
    batch, heads, rows, _ = request.query.shape
    _, kv_heads, keys, head_dim = request.key.shape
    step = max(1, _KEY_ELEMENTS_AT_ONCE // (keys * max(head_dim, rows) * heads // kv_heads))
    # Apple's GPUs and some of Intel's have no float64.
    device = request.query.device if request.query.is_cuda else torch.device("cpu")

    def run(part: Request) -> torch.Tensor:
        mask = part.mask and Dense(part.mask.tensor.to(device))
        tensors = (x.to(device).double() for x in part.tensors)
        return sdpa_math.kernel().run(replace(part.with_tensors(*tensors), mask=mask)).out

    def run_sample(sample: Request) -> torch.Tensor:
        starts = range(0, kv_heads, step)
        return torch.cat([run(split.part(sample, split.HEADS, s, s + step)) for s in starts], 1)

    return torch.cat([run_sample(split.part(request, split.BATCH, i, i + 1)) for i in range(batch)])


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm. Where zeros are expected, it is the absolute error."""
    distance = (actual.to(expected.device).double() - expected).norm()
    return float(distance) / (float(expected.norm()) or 1.0)


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float, part: str) -> None:
    error = relative_error(actual, expected)
    if not error <= limit + 1e-6 / (float(expected.norm()) or 1.0):
        raise WrongResultError(f"its {part} had a relative error of {error:.2g}")


def runner(candidate: Candidate, request: Request, training: bool) -> Run:
    """`candidate`, with the transforms that this request needs."""
    with torch.set_grad_enabled(training):
        spec = describe(request, training)
    return pipeline.composed(candidate, pipeline.transforms_for(candidate, spec))


def results(run: Run, request: Request, training: bool) -> list[torch.Tensor]:
    """The output, and in training the gradients. The caller's tensors get none."""
    with torch.set_grad_enabled(training):
        leaves = [x.detach().requires_grad_(training) for x in request.tensors]
        request = request.with_tensors(*leaves)
        if isinstance(request.mask, Dense) and request.mask.tensor.requires_grad:
            leaves.append(request.mask.tensor.detach().requires_grad_(training))
            request.mask = Dense(leaves[-1])
        out = run(request).out
        gradients = torch.autograd.grad(out, leaves, out.detach()) if training else ()
    return [out.detach(), *gradients]


def _seeded_call(candidate: Candidate, spec: CallSpec, device: torch.device) -> Request:
    """A small call of the same form, with the same values on any device."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, compute_dtype(spec))

    head_dim, value_dim, kv_heads = spec.query_shape[3], spec.value_shape[3], 2 - spec.grouped
    sizes = [(_QUERIES, 2, head_dim), (_KEYS, kv_heads, head_dim), (_KEYS, kv_heads, value_dim)]
    query, key, value = (draw(2, *size).transpose(1, 2) for size in sizes)
    request = Request(query, key, value, is_causal=spec.causal, scale=0.7 * head_dim**-0.5)
    if spec.mask_kind == "dense":
        request.mask = Dense(draw(2, 1, _QUERIES, _KEYS).requires_grad_(spec.mask_gradient))
    elif spec.mask_kind == "padding":
        request.mask = KeyMask(draw(1 if candidate.strategy == "unpad" else 2, 1, 1, _KEYS) > -0.5)
    return request


def _call_on_device(candidate: Candidate, spec: CallSpec) -> Request:
    request = _seeded_call(candidate, spec, spec.device)
    is_read = spec.mask is not None and spec.mask.padding is not None
    return with_mask_read(request) if is_read and request.mask is not None else request


def _prove_lse(candidate: Candidate, spec: CallSpec) -> None:
    expected = sdpa_math.log_sum_exp(_seeded_call(candidate, spec, torch.device("cpu")))
    request = replace(_call_on_device(candidate, spec), return_lse=True)
    actual = runner(candidate, request, False)(request).lse
    limit = 0.03 if candidate.backend.exact else 0.2
    if actual is None or not torch.allclose(actual.cpu(), expected, rtol=0, atol=limit):
        raise WrongResultError("its log-sum-exp was wrong")


def prove(candidate: Candidate, spec: CallSpec) -> None:
    """Raise unless the candidate is right on a small call, with its gradients in training."""
    is_read = spec.mask is not None and spec.mask.padding is not None
    sizes = (spec.query_shape[3], spec.value_shape[3], spec.grouped)
    masking = (spec.causal, spec.mask_kind, spec.mask_gradient, is_read)
    wanted = (spec.training, spec.return_lse)
    form = (candidate.label, spec.device, compute_dtype(spec), sizes, masking, wanted)
    if form in _proven:
        return
    on_cpu = _seeded_call(candidate, spec, torch.device("cpu"))
    rows = torch.arange(_QUERIES, device="cpu")
    expected = results(lambda r: Result(reference(only_rows(r, rows))), on_cpu, spec.training)
    request = _call_on_device(candidate, spec)
    actual = results(runner(candidate, request, spec.training), request, spec.training)
    exact_limit = 0.015 if request.query.element_size() == 2 else 0.003
    parts = ("output", "query gradient", "key gradient", "value gradient", "mask gradient")
    for part, got, right in zip(parts, actual, expected, strict=False):
        require_close(got, right.double(), exact_limit if candidate.backend.exact else 0.08, part)
    if not all(
        torch.equal(x.cpu(), y) for x, y in zip(request.tensors, on_cpu.tensors, strict=True)
    ):
        raise WrongResultError("it changed its inputs")
    if spec.return_lse:
        _prove_lse(candidate, spec)
    _proven.put(form, True)
