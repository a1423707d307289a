"""Checking a kernel against float64: on small seeded inputs, and on rows of a real call."""

from __future__ import annotations

from dataclasses import replace

import torch

from attnsel.adapters import sdpa_math
from attnsel.adapters.transforms import split
from attnsel.core.cache import BoundedCache
from attnsel.core.call import READ, Call, Options, Result, Run
from attnsel.core.limits import LOSSY_TOLERANCE
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import relative_error
from attnsel.masks import convert
from attnsel.masks.classify import with_mask_read
from attnsel.masks.runs import Runs
from attnsel.planning import pipeline
from attnsel.planning.candidates import Candidate
from attnsel.planning.describe import Conditions, compute_dtype, describe

_QUERIES, _KEYS = 137, 203  # ragged for every tile size
_KEY_ELEMENTS_AT_ONCE = 2**22
_proven: BoundedCache[object, bool] = BoundedCache(1024)


class WrongResultError(Exception):
    pass


def spaced_rows(call: Call, count: int) -> torch.Tensor:
    length = call.query.shape[2]
    rows = torch.linspace(0, length - 1, min(length, count), dtype=torch.float64, device="cpu")
    return rows.round().long().to(call.query.device)


def only_rows(call: Call, rows: torch.Tensor, causal: bool) -> Call:
    """The call for these queries alone, with all its masking in one dense mask."""

    def pick(x: torch.Tensor) -> torch.Tensor:
        return x if x.shape[2] == 1 else x[:, :, rows]

    mask = None if call.mask is None else pick(call.mask)
    if isinstance(call.structure, Runs):
        edges = call.structure.edges_of(rows.cpu()).to(rows.device)
        mask = convert.from_edges(edges, call.key.shape[2])
    if causal:
        mask = convert.with_causal(mask, rows, call.key)
    return Call(call.query[:, :, rows], call.key, call.value, mask)


def reference(call: Call, scale: float | None) -> torch.Tensor:
    """The result of `only_rows` in float64, a few heads at a time. It is differentiable."""
    batch, heads, rows, _ = call.query.shape
    _, kv_heads, keys, head_dim = call.key.shape
    step = max(1, _KEY_ELEMENTS_AT_ONCE // (keys * max(head_dim, rows) * heads // kv_heads))
    # Apple's GPUs and some of Intel's have no float64.
    device = call.query.device if call.query.is_cuda else torch.device("cpu")
    math = sdpa_math.bind(CallSpec(call.query.shape, call.key.shape, scale=scale))

    def run(part: Call) -> torch.Tensor:
        query, key, value = (x.to(device).double() for x in part.tensors)
        return math(
            Call(query, key, value, part.mask if part.mask is None else part.mask.to(device))
        ).out

    def run_sample(sample: Call) -> torch.Tensor:
        starts = range(0, kv_heads, step)
        return torch.cat([run(split.part(sample, split.HEADS, s, s + step)) for s in starts], 1)

    return torch.cat([run_sample(split.part(call, split.BATCH, i, i + 1)) for i in range(batch)])


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float, part: str) -> None:
    error = relative_error(actual, expected)
    if not error <= limit + 1e-6 / (float(expected.norm()) or 1.0):
        raise WrongResultError(f"its {part} had a relative error of {error:.2g}")


def options_of(spec: CallSpec) -> Options:
    """All but its dropout."""
    options = Options(0.0, spec.causal, spec.scale, True, spec.return_lse)
    return options._replace(applied=(READ,) * spec.mask_read)


def runner(candidate: Candidate, call: Call, options: Options, training: bool) -> Run:
    """`candidate`, with the transforms that this call needs."""
    with torch.set_grad_enabled(training):
        return pipeline.bind(candidate, describe(call, options, Conditions(training=training)))


def results(run: Run, call: Call, training: bool) -> list[torch.Tensor]:
    """The output, and in training the gradients. The caller's tensors get none."""
    with torch.set_grad_enabled(training):
        leaves = [x.detach().requires_grad_(training) for x in call.tensors]
        call = call.with_tensors(*leaves)
        if call.mask is not None and call.mask.requires_grad:
            call.mask = call.mask.detach().requires_grad_(training)
            leaves.append(call.mask)
        out = run(call).out
        gradients = torch.autograd.grad(out, leaves, out.detach()) if training else ()
    return [out.detach(), *gradients]


def _shapes_of_blocks(candidate: Candidate, spec: CallSpec) -> frozenset[str]:
    """Those that the kernel gets."""
    if spec.blocks is None or candidate.strategy == "mask":
        return frozenset()
    if candidate.strategy == "blocks":
        return frozenset(each.shape for each in spec.blocks.kinds)
    return frozenset([spec.blocks.packing or "full" if candidate.strategy == "varlen" else "band"])


def _seeded_call(candidate: Candidate, spec: CallSpec, device: torch.device) -> Call:
    """A small call of the same form, with the same values on any device."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, compute_dtype(spec))

    head_dim, value_dim, kv_heads = spec.query_shape[3], spec.value_shape[3], 2 - spec.grouped
    sizes = [(_QUERIES, 2, head_dim), (_KEYS, kv_heads, head_dim), (_KEYS, kv_heads, value_dim)]
    query, key, value = (draw(2, *size).transpose(1, 2) for size in sizes)
    call = Call(query, key, value)
    if shapes := _shapes_of_blocks(candidate, spec):
        rows, keys = (
            torch.arange(_QUERIES, device=device)[:, None],
            torch.arange(_KEYS, device=device),
        )
        first = keys <= (rows if "causal" in shapes else 30)
        second = (keys < 9) | (keys >= (rows if "band" in shapes else 50))
        if shapes == {"causal"}:
            second &= keys <= rows + _KEYS - _QUERIES
        call.mask = torch.where(rows < 70, first, second)[None, None]
    elif spec.has_key_bias and candidate.backend.key_bias:
        call.mask = draw(2, 1, 1, _KEYS)
    elif spec.mask_kind == "dense":
        call.mask = draw(2, 1, _QUERIES, _KEYS).requires_grad_(spec.mask_gradient)
    elif spec.mask_kind == "padding":
        call.mask = draw(1 if candidate.strategy == "unpad" else 2, 1, 1, _KEYS) > -0.5
    return call


def prove(candidate: Candidate, spec: CallSpec) -> None:
    """Raise unless the candidate is right on a small call, with its gradients in training."""
    is_padded = spec.mask is not None and spec.mask.padding is not None
    shapes = _shapes_of_blocks(candidate, spec)
    is_read, exact = is_padded or bool(shapes), candidate.backend.exact
    sizes = (spec.query_shape[3], spec.value_shape[3], spec.grouped)
    masking = (spec.causal, spec.mask_kind, spec.mask_gradient, spec.has_key_bias, is_read, shapes)
    wanted = (spec.training, spec.return_lse)
    form = (candidate.label, spec.device, compute_dtype(spec), sizes, masking, wanted)
    if form in _proven:
        return
    causal = spec.causal and not shapes
    options = Options(0.0, causal, 0.7 * sizes[0] ** -0.5, True, spec.return_lse)
    on_cpu, call = (_seeded_call(candidate, spec, x) for x in (torch.device("cpu"), spec.device))
    rows = torch.arange(_QUERIES, device="cpu")

    def in_float64(call: Call) -> Result:
        return Result(reference(only_rows(call, rows, causal), options.scale))

    expected = results(in_float64, on_cpu, spec.training)
    if is_read and call.mask is not None:
        call, options = with_mask_read(call, options)
    run = runner(replace(candidate, max_error=None), call, options, spec.training)
    exact_limit = 0.015 if call.query.element_size() == 2 else 0.003
    parts = ("output", "query gradient", "key gradient", "value gradient", "mask gradient")
    for part, got, right in zip(parts, results(run, call, spec.training), expected, strict=False):
        require_close(got, right.double(), exact_limit if exact else LOSSY_TOLERANCE, part)
    if not all(torch.equal(x.cpu(), y) for x, y in zip(call.tensors, on_cpu.tensors, strict=True)):
        raise WrongResultError("it changed its inputs")
    if spec.return_lse:
        lse = run(call).lse
        right = sdpa_math.log_sum_exp(on_cpu, spec._replace(scale=options.scale, causal=causal))
        if lse is None or not torch.allclose(lse.cpu(), right, rtol=0, atol=0.03 if exact else 0.2):
            raise WrongResultError("its log-sum-exp was wrong")
    _proven.put(form, True)
