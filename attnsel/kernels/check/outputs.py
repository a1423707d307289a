"""Checking a lossy output on a sample of rows, and redoing what is over budget. Nothing waits."""

import torch
import triton
import triton.language as tl

from attnsel.kernels.check import exact, scheme
from attnsel.kernels.check.exact import COMPARED, attend, finish, merging, slope_of
from attnsel.kernels.check.sample import (
    BLOCK,
    KEY_PEAK,
    REACH,
    SAMPLE_PLANES,
    SIZE,
    SIZES,
    SPREAD,
    TOTALS,
    draw,
    estimate,
)
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.check.views import (
    Problem,
    head_of,
    load_rows,
    squared_norms,
    store_rows,
    unpacked,
    view,
)
from attnsel.kernels.forward.variants import GpuInfo
from attnsel.kernels.numerics import bound
from attnsel.kernels.program import Recorder
from attnsel.kernels.scheme import noise_per_norms

WORST_ROW, SURE_SPREAD = tl.constexpr(scheme.WORST_ROW), tl.constexpr(scheme.SURE_SPREAD)
WINDOW, WINDOW_BUDGETS = tl.constexpr(scheme.WINDOW), tl.constexpr(scheme.WINDOW_BUDGETS)
ROW_BUDGETS = tl.constexpr(scheme.ROW_BUDGETS)
_STEP = tl.constexpr(64)  # blocks at a time


@triton.jit(do_not_specialize=["span"])
def _attend_sample(
    Parts: tl.tensor,  # [B * H, spans, samples, D]: a row's weighted values over a span of keys
    Masses: tl.tensor,  # [B * H, spans, 2, samples]: the sum of its weights, and its top score
    Rows: tl.tensor,
    span: tl.int32,  # in tiles
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Keep: tl.tuple, Mask: tl.tuple,
    sizes: tl.tuple, scale: tl.float32,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    heads, kv_heads, _, key_length = unpacked(sizes)
    batch_head, samples = tl.program_id(0).to(tl.int64), tl.num_programs(2) * M
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    kv_head, draws = head // (heads // kv_heads), tl.program_id(2) * M + tl.arange(0, M)
    rows = tl.load(Rows + batch_head * samples + draws)
    query = load_rows(head_of(Q, batch, head), rows, tl.full([M], 1, tl.int1), HEAD_DIM, D)
    first = tl.program_id(1) * span * N
    acc, total, top = attend(
        query, rows, (head_of(K, batch, kv_head), head_of(V, batch, kv_head), key_length, scale),
        None if Keep is None else head_of(Keep, batch, head, 1),
        None if Mask is None else head_of(Mask, batch, head, 1),
        first, tl.minimum(first + span * N, key_length), CAUSAL, N, HEAD_DIM,
    )  # fmt: skip
    part = batch_head * tl.num_programs(1) + tl.program_id(1)
    tl.store(Parts + (part * samples + draws)[:, None] * D + tl.arange(0, D)[None, :], acc)
    tl.store(Masses + part * 2 * samples + draws, total)
    tl.store(Masses + part * 2 * samples + samples + draws, top)


@triton.jit(do_not_specialize=["spans"])
def _compare(
    Errors: tl.tensor,  # [B * H, samples], squared
    Parts: tl.tensor,
    Masses: tl.tensor,
    Rows: tl.tensor,
    spans: tl.int32,
    Out: tl.tuple,
    Lse: tl.tensor,  # None if its error does not count
    Mask: tl.tuple,
    sizes: tl.tuple,
    scale: tl.float32,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
) -> None:
    heads, _, length, _ = unpacked(sizes)
    batch_head, samples = tl.program_id(0).to(tl.int64), tl.num_programs(1) * COMPARED
    draws, slope = tl.program_id(1) * COMPARED + tl.arange(0, COMPARED), slope_of(Mask, scale)
    acc, total = tl.zeros([COMPARED, D], tl.float32), tl.zeros([COMPARED], tl.float32)
    top = total - float("inf")
    for span in tl.range(bound(spans), num_stages=4):
        part = batch_head * spans + span
        old, new, top = merging(top, tl.load(Masses + part * 2 * samples + samples + draws), slope)
        own = tl.load(Parts + (part * samples + draws)[:, None] * D + tl.arange(0, D)[None, :])
        acc = acc * old[:, None] + own * new[:, None]
        total = total * old + tl.load(Masses + part * 2 * samples + draws) * new
    right, lse = finish(acc, total, top, slope)
    rows = tl.load(Rows + batch_head * samples + draws)
    Head = head_of(Out, tl.program_id(0) // heads, tl.program_id(0) % heads)
    errors = squared_norms(load_rows(Head, rows, rows >= 0, HEAD_DIM, D) - right)
    if Lse is not None:  # where results are merged, its error scales the row
        gap = tl.where(total == 0, 0.0, tl.load(Lse + batch_head * length + rows) - lse)
        errors += gap * gap * squared_norms(right)
    tl.store(Errors + batch_head * samples + draws, errors)


@triton.jit
def _is_window_off(
    Errors: tl.tensor, Sizes: tl.tensor, draws: tl.tensor, max_error: tl.tensor
) -> tl.tensor:
    """Of the window that starts at each draw."""
    is_whole, sums = draws + WINDOW <= draws.shape[0], tl.zeros(draws.shape, tl.float32)
    for step in tl.static_range(WINDOW):
        size = tl.maximum(tl.load(Sizes + draws + step, is_whole, other=0.0), 1e-37)
        relative = tl.load(Errors + draws + step, is_whole, other=0.0) / size
        sums += tl.minimum(relative, ROW_BUDGETS * ROW_BUDGETS * max_error * max_error)
    return tl.sqrt(sums / WINDOW) > WINDOW_BUDGETS * max_error


@triton.jit(do_not_specialize=["length"])
def _judge(
    Verdicts: tl.tensor,
    Redo: tl.tensor,  # int8 [B * H, blocks]
    Errors: tl.tensor,
    Rows: tl.tensor,
    Facts: tl.tensor,
    Totals: tl.tensor,
    max_error: tl.float32,
    noise: tl.float32,  # squared, over the squared norms
    length: tl.int32,
    SAMPLES: tl.constexpr,
) -> None:
    batch_head, draws = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLES)
    Errors, Rows = Errors + batch_head * SAMPLES, Rows + batch_head * SAMPLES
    Facts, Totals = Facts + batch_head * SAMPLE_PLANES * SAMPLES, Totals + batch_head * TOTALS
    spread, total = tl.load(Facts + SPREAD * SAMPLES + draws), tl.load(Totals + SIZES)
    terms = tl.load(Errors + draws) * spread
    squared = estimate(terms, total)[1]
    noises = tl.load(Facts + REACH * SAMPLES + draws) * noise * tl.load(Totals + KEY_PEAK)
    worst = tl.minimum(noises, WORST_ROW) * tl.load(Facts + SIZE * SAMPLES + draws)
    unseen = tl.max(tl.where(spread > SURE_SPREAD, worst * tl.maximum(spread, 1.0), 0.0), 0)
    is_within = squared + unseen / tl.maximum(total, 1e-37) <= max_error * max_error
    is_redone = ~is_within & (max_error < float("inf"))

    is_off = _is_window_off(Errors, Facts + SIZE * SAMPLES, draws, max_error)
    first = (tl.load(Rows + draws - 1, draws > 0, other=0) // BLOCK)[None, :]
    last = tl.load(Rows + draws + WINDOW, draws + WINDOW < SAMPLES, other=length) // BLOCK
    last = tl.where(is_off, last, -1)[None, :]
    blocks = tl.cdiv(length, BLOCK)
    for start in range(0, bound(blocks), _STEP):
        block = start + tl.arange(0, _STEP)
        is_near = (first <= block[:, None]) & (block[:, None] <= last)
        redo = tl.max(is_near.to(tl.int32), 1) | is_redone.to(tl.int32)
        tl.store(Redo + batch_head * blocks + block, redo.to(tl.int8), block < blocks)
    tl.debug_barrier()
    is_kept = tl.load(Redo + batch_head * blocks + tl.load(Rows + draws) // BLOCK) == 0
    error = estimate(tl.where(is_kept, terms, 0.0), total)[0]
    tl.store(Verdicts + 2 * batch_head, tl.where(is_redone, 0.0, error))
    tl.store(Verdicts + 2 * batch_head + 1, is_redone.to(tl.float32))


@triton.jit
def _redo(
    Out: tl.tuple,
    Lse: tl.tensor,
    Redo: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Keep: tl.tuple, Mask: tl.tuple,
    sizes: tl.tuple, scale: tl.float32,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(Redo + tl.program_id(0) // (BLOCK // M)) == 0:
        return
    heads, kv_heads, length, key_length = unpacked(sizes)
    blocks = tl.cdiv(length, BLOCK) * (BLOCK // M)
    batch_head, places = tl.program_id(0) // blocks, tl.program_id(0) % blocks * M + tl.arange(0, M)
    batch, head = batch_head // heads, batch_head % heads
    kv_head, rows = head // (heads // kv_heads), tl.minimum(places, length - 1)
    query = load_rows(head_of(Q, batch, head), rows, tl.full([M], 1, tl.int1), HEAD_DIM, D)
    acc, total, top = attend(
        query, rows, (head_of(K, batch, kv_head), head_of(V, batch, kv_head), key_length, scale),
        None if Keep is None else head_of(Keep, batch, head, 1),
        None if Mask is None else head_of(Mask, batch, head, 1),
        0, key_length, CAUSAL, N, HEAD_DIM,
    )  # fmt: skip
    out, lse = finish(acc, total, top, slope_of(Mask, scale))
    store_rows(head_of(Out, batch, head), places, places < length, out, HEAD_DIM)
    if Lse is not None:
        tl.store(Lse + batch_head.to(tl.int64) * length + places, lse, places < length)


def mend(
    gpu: GpuInfo,
    rules: Rules,
    program: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The launcher. It mends `out` and `lse` in place, and gives the verdicts."""
    problem = Problem(query, key, value, mask, rules)
    arguments, dim = problem.arguments, problem.dims["D"]
    shape, sample = exact.tiling(gpu.has_wgmma, dim), draw(program, problem, out)
    (batch_heads, samples), length = sample.rows.shape, query.shape[2]

    # The keys are split, so that the few rows still fill the GPU.
    tiles, row_blocks = -(-key.shape[2] // shape.keys), samples // shape.rows
    span = -(-tiles // max(2 * gpu.sm_count // (batch_heads * row_blocks), 1))
    spans = -(-tiles // span)
    parts = program.empty(torch.float32, batch_heads, spans, samples, dim)
    masses = program.empty(torch.float32, batch_heads, spans, 2, samples)
    grid = (batch_heads, spans, row_blocks)
    program.launch(
        _attend_sample, grid, parts, masses, sample.rows, span, **arguments, **shape.options
    )
    errors = program.empty(torch.float32, batch_heads, samples)
    program.launch(
        _compare, (batch_heads, samples // COMPARED.value),
        errors, parts, masses, sample.rows, spans, view(out), lse if rules.judges_lse else None,
        arguments["Mask"], arguments["sizes"], rules.scale, **problem.dims,
    )  # fmt: skip

    verdicts = program.empty(torch.float32, batch_heads, 2)
    redo = program.empty(torch.int8, batch_heads, -(-length // scheme.BLOCK))
    noise = noise_per_norms(rules.scale, max(dim, 64)) ** 2
    program.launch(
        _judge, (batch_heads,), verdicts, redo, errors, *sample, rules.max_error, noise, length,
        SAMPLES=samples,
    )  # fmt: skip
    grid = (redo.numel() * (scheme.BLOCK // shape.rows), 1, 1)
    program.launch(_redo, grid, view(out), lse, redo, **arguments, **shape.options)
    return [verdicts]
