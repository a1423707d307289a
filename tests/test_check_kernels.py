"""The error check's kernels, against their arithmetic in plain torch and against float64."""

import functools

import pytest
import torch
from direct_launch import Direct
from support import DEVICE, error, math_attention, math_lse, random_qkv, results

pytest.importorskip("triton")

from attnsel.kernels.check import gradients, outputs, reference, sample, verify
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.check.views import Problem
from attnsel.kernels.forward import variants
from attnsel.kernels.program import run_once
from attnsel.kernels.verify import trial_edges
from attnsel.masks.convert import from_edges
from attnsel.planning import budget_in_torch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HERE = variants.gpu_of(torch.device(DEVICE))
GPUS = [HERE, *[variants.GpuInfo("GeForce RTX 4090", (8, 9), 128)] * HERE.has_wgmma]
WAYS = [*(gpu.name for gpu in GPUS), "torch"]
MASKS = {
    "none": lambda *_: None,
    "causal": lambda *_: None,
    "keys": lambda _, keys: torch.rand(1, 1, 1, keys, device=DEVICE) < 0.7,
    "dense": lambda *sizes: torch.rand(1, 2, *sizes, device=DEVICE).tril(150) > 0.5,
    "edges": lambda *sizes: trial_edges(*sizes).to(DEVICE),
    "key bias": lambda _, keys: torch.randn(1, 1, 1, keys, device=DEVICE),
    "bias": lambda *sizes: torch.randn(1, 1, *sizes, device=DEVICE).bfloat16(),
}


def mend(way, rules, *tensors):
    is_backward = len(tensors) > 6
    if way == "torch":
        function = budget_in_torch.mend_gradients if is_backward else budget_in_torch.mend_output
        return function(rules, *tensors)
    launcher = (gradients if is_backward else outputs).mend
    return run_once(functools.partial(launcher, GPUS[WAYS.index(way)], rules), *tensors)[0]


def noisy(x, *errors):
    """With that relative error in each head."""
    noise = torch.randn_like(x) * x.square().mean(3, keepdim=True).sqrt()
    return (x + noise * torch.tensor(errors, device=DEVICE)[:, None, None]).bfloat16().contiguous()


def poisoned(tensors, mask):
    return [tensors[0], *(x.masked_fill(~mask.mT, torch.nan) for x in tensors[1:])]


@pytest.mark.parametrize("length", [3, 700, pytest.param(70000, marks=pytest.mark.gpu)])
def test_the_sample_is_the_references(length):
    query, _, out = random_qkv(1, 1, length, length)
    query[0, 0, length // 2] *= length**0.5
    out[0, 0, -2:] *= length**0.5
    problem = Problem(query, query, query, None, Rules(0.05, 0.1))
    rows, facts, totals = sample.draw(Direct(DEVICE), problem, out, query)
    sizes, reaches = (x[0].float().square().sum(2) for x in (out, query))
    expected, spread = reference.draw(sizes, reaches, rows.shape[1])
    assert (rows - expected).abs().max() <= 1 and {length // 2, length - 1} <= set(rows[0].tolist())
    assert error(facts[:, 0][rows == expected], spread[rows == expected]) < 1e-3
    assert totals[0, 0].item() == pytest.approx(sizes.sum().item(), rel=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("form", "dim"),
    [("none", 256), ("causal", 40), ("keys", 128), ("dense", 64), ("bias", 64), ("edges", 64)],
)
def test_the_head_over_budget_is_redone_and_the_other_keeps_its_bits(way, form, dim):
    tensors, mask = random_qkv(1, 2, 150, 300, dim, kv_heads=1), MASKS[form](150, 300)
    if form == "dense":
        mask[:, :, 5] = False
    options = dict(is_causal=form == "causal", enable_gqa=True)
    dense = from_edges(mask, 300) if form == "edges" else mask
    right, right_lse = (
        math_attention(*tensors, dense, **options),
        math_lse(*tensors[:2], dense, **options),
    )
    out, lse = noisy(right, 0.03, 0.07), (right_lse + 0.001).float()
    before, rules = out.clone(), Rules(0.05, dim**-0.5, form == "causal", judges_lse=True)
    tensors = poisoned(tensors, mask) if form == "keys" else tensors
    verdicts = mend(way, rules, *tensors, mask, out, lse)
    assert verdicts.flatten().tolist() == pytest.approx([0.03, 0, 0, 1], abs=0.003)
    assert torch.equal(out[:, 0], before[:, 0]) and error(out[:, 1], right[:, 1]) < 0.004
    assert torch.allclose(lse[:, 1], right_lse[:, 1].float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["nan", "lse", "noisy logits"])
def test_what_no_sampled_output_shows(way, fault):
    tensors = random_qkv(1, 1, 1000, 130)
    tensors[0] *= 300 if fault == "noisy logits" else 1
    out = math_attention(*tensors).bfloat16()
    lse = math_lse(*tensors[:2]).float() + 0.1 * (fault == "lse")
    if fault == "nan":
        out[0, 0, 501, 3] = torch.nan
    verdicts = mend(way, Rules(0.05, 0.125, judges_lse=True), *tensors, None, out, lse)
    assert verdicts.tolist() == [[0, 1]] and error(out, math_attention(*tensors)) < 0.004


@pytest.mark.parametrize("way", WAYS)
def test_a_few_dozen_noisy_rows_are_not_vouched_for_by_those_that_were_drawn(way):
    tensors = random_qkv(1, 1, 2048, 130)
    tensors[0][:, :, 600:640] *= 80
    tensors[0] /= 4 ** (tensors[0].norm(dim=3, keepdim=True) < 20)
    out = math_attention(*tensors).bfloat16()
    assert mend(way, Rules(0.05, 0.125), *tensors, None, out, None).tolist() == [[0, 1]]


@pytest.mark.parametrize("way", WAYS)
def test_a_run_of_small_rows_that_is_far_off_is_redone(way):
    query, key, value = tensors = random_qkv(1, 1, 1280, 130)
    query *= 4
    query[:, :, 700:900] /= 100
    right = math_attention(*tensors)
    out = noisy(right, 0.01)
    out[:, :, 700:900] = noisy(right[:, :, 700:900], 0.2)
    before = out.clone()
    assert error(out, right) < 0.02
    verdicts = mend(way, Rules(0.05, 0.125), query, key, value, None, out, None)
    assert verdicts[0].tolist() == pytest.approx([error(out, right), 0], rel=0.15)
    assert error(out[:, :, 700:900], right[:, :, 700:900]) < 0.004
    assert torch.equal(out[:, :, :384], before[:, :, :384])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("form", "dim", "wrong"),
    [("none", 128, 0), ("causal", 40, 1), ("keys", 64, 2), ("edges", 64, 1), ("key bias", 64, 0)],
)
def test_a_head_with_one_gradient_over_budget_is_redone(way, form, dim, wrong):
    tensors, mask = random_qkv(1, 4, 100, 140, dim, kv_heads=2), MASKS[form](100, 140)
    options, gradient = (
        dict(is_causal=form == "causal", enable_gqa=True),
        torch.randn_like(tensors[0]),
    )
    dense = from_edges(mask, 140) if form == "edges" else mask
    out, *right = results(math_attention, [x.double() for x in tensors], dense, options, gradient)
    found = [noisy(x, *[0.06] * x.shape[1]) for x in right]
    found[wrong][:, -1] = noisy(right[wrong][:, -1:], 0.14)[:, 0]
    before, lse = [x.clone() for x in found], math_lse(*tensors[:2], dense, **options).float()
    tensors = poisoned(tensors, mask) if form == "keys" else tensors
    forward = (noisy(out.detach(), *[0.01] * 4), lse, gradient)
    verdicts = mend(way, Rules(0.05, dim**-0.5, form == "causal"), *tensors, mask, *forward, *found)
    assert verdicts[:, 1].tolist() == [0, 2]
    for got, was, wanted in zip(found, before, right, strict=True):
        assert torch.equal(got.chunk(2, 1)[0], was.chunk(2, 1)[0])
        assert error(got.chunk(2, 1)[1], wanted.chunk(2, 1)[1]) < 0.006


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_a_sample_of_gradients_is_summed_over_spans(causal):
    tensors, options = random_qkv(1, 1, 520, 530, 32), {"is_causal": causal}
    gradient, lse = torch.randn_like(tensors[0]), math_lse(*tensors[:2], None, **options).float()
    right = results(math_attention, [x.double() for x in tensors], None, options, gradient)
    out, *found = (x.detach().bfloat16() for x in right)
    rules = Rules(0.005, 32**-0.5, causal)  # so tight that a missed span would show
    launcher = functools.partial(gradients.mend, HERE._replace(sm_count=128), rules)
    assert run_once(launcher, *tensors, None, out, lse, gradient, *found)[0].tolist() == [[0, 0]]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_the_trial_before_first_use_fails_kernels_that_redo_nothing(backward, monkeypatch):
    def idle(gpu, rules, program, *_):
        return [program.empty(torch.float32, 2, 2)]

    form = verify.Form(torch.device(DEVICE), torch.float16, 64, None, Rules(1, 1), True, backward)
    assert verify.failure.__wrapped__(form) is None
    monkeypatch.setattr(gradients if backward else outputs, "mend", idle)
    assert "was off by" in verify.failure.__wrapped__(form)
