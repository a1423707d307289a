"""What attnsel says that it gained: the report's first line, and `trial`."""

import math
import random

import pytest
import torch
from custom_models import INPUT, Layer, Net
from support import random_qkv, scaled_query
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.dispatch.gain import gain_of
from attnsel.dispatch.keeping.worth import UNMEASURED
from attnsel.dispatch.record import Record
from attnsel.planning.plan import choice_of


def qkv():
    return random_qkv(dim=16, device="cpu", dtype=torch.float32)


def test_the_saving_is_what_a_pass_really_saves(clock):
    def seconds_of_a_pass(backend):
        attnsel.set_backend(model, backend)
        for _ in range(3):
            start = clock.now
            [layer(*qkv()) for layer in model]
        return clock.now - start

    clock.add("quick", 4)
    model = torch.nn.ModuleList([Layer() for _ in range(5)])
    saved = seconds_of_a_pass("sdpa") - seconds_of_a_pass("auto")
    report = attnsel.report(model)
    assert (report.speedup, report.seconds_saved) == pytest.approx((2.5, saved))
    assert str(report).splitlines()[0] == report.summary
    assert "on quick, 2.50 times as fast as torch's default. That saves about 30 ms" in str(report)


def test_a_recompute_is_not_taken_for_another_pass(clock):
    clock.add("quick", 2, backward=5)
    savings = []
    for steps in (1, 3):
        layer = Layer()
        attnsel.set_backend(layer, "auto")
        for _ in range(steps):
            tensors = [x.requires_grad_() for x in qkv()]
            checkpoint(layer, *tensors, use_reentrant=False).sum().backward()
        savings.append(attnsel.report(layer).seconds_saved)
    assert savings == pytest.approx([(0.010 - 0.007) * 4.5 / 3.5] * 2)


@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize(("later", "saved"), [("", 0.008), ("the GPU is nearly full", 0)])
def test_the_step_that_measures_whether_to_keep_does_not_lower_the_saving(steps, later, saved):
    record = Record()
    record.is_checkpointed = True
    record.calls[choice_of("cudnn", "torch", seconds=(0.035, 0.035))] = 2 * steps
    record.recomputes.update({UNMEASURED: 1, later: steps - 1})
    assert gain_of([record]).seconds_saved == pytest.approx(saved)  # a forward, less the keeping


@pytest.mark.parametrize(
    ("backend", "verdict"),
    [("auto", "no gain here"), ("sdpa", "no gain here"), ("slow", "Only auto, fast and")],
)
def test_no_gain_is_claimed_that_was_not_measured(backend, verdict, clock):
    clock.add("slow", 30)
    layer = Layer()
    attnsel.set_backend(layer, backend)
    assert attnsel.report(layer).summary == "No attention call has been routed."
    layer(*qkv())
    assert verdict in attnsel.report(layer).summary


def test_long_layer_names_stay_whole_and_the_facts_are_attributes(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    name = "up_blocks_" + "attentions_transformer_blocks_" * 4
    model = torch.nn.ModuleDict({name: Layer()})
    attnsel.set_backend(model, "math")
    model[name](*qkv())
    report = attnsel.report(model)
    assert name in str(report).split()
    assert report.not_routed == {} and report.kernels[name][0].split()[0] in str(report)


def test_trial_compares_from_one_seed_and_leaves_the_model_as_it_was(capsys):
    def run():
        return {"images": [model(INPUT + torch.randn_like(INPUT) * random.random()).sigmoid()]}

    attnsel.register_backend("off", scaled_query(1.5), exact=False)
    attnsel.register_backend("x3", scaled_query(3))
    model = Net()
    with torch.no_grad():
        torch.manual_seed(7), random.seed(7)
        plain = run()["images"][0]
        attnsel.set_backend(model, "x3")
        model(INPUT)
        state = torch.get_rng_state(), random.getstate()
        result = attnsel.trial(model, run, ["SDPA", "off"], seed=7)
    assert torch.get_rng_state().equal(state[0]) and random.getstate() == state[1]
    assert result.outputs["plain"]["images"][0].equal(plain)
    squares = (result.outputs["off"]["images"][0] - plain).square().mean()
    expected = {"plain": math.inf, "sdpa": math.inf, "off": -10 * math.log10(squares)}
    assert result.psnr == pytest.approx(expected, rel=1e-4)
    assert result.reports["off"].calls == {"off": 4} and min(result.seconds.values()) > 0
    assert f"{expected['off']:.1f}" in capsys.readouterr().out
    assert attnsel.report(model).calls == {"x3": 2}


def test_trial_refuses_before_it_runs_and_survives_an_error(monkeypatch):
    model = Net()
    with pytest.raises(attnsel.AttnselError, match="Did you mean 'fast'"):
        attnsel.trial(model, pytest.fail, ["sdpa", "fsat"])
    with pytest.raises(attnsel.AttnselError, match="run must be a function"):
        attnsel.trial(model, INPUT)
    attnsel.set_backend(model, "math")
    with pytest.raises(ZeroDivisionError):
        attnsel.trial(model, lambda: 1 / 0)
    model(INPUT)
    assert attnsel.report(model).calls == {"math": 2}
    monkeypatch.setenv("ATTNSEL_BACKEND", "sdpa")
    with pytest.raises(attnsel.AttnselError, match="ATTNSEL_BACKEND"):
        attnsel.trial(model, pytest.fail)
