"""attnsel.compare."""

import gc
import time
import weakref

import custom_models as models
import pytest
import torch
from custom_models import INPUT, Layer, Net, assert_close, step
from support import DEVICE, error, math_attention, random_qkv, scaled_query
from tiny_models import MODELS, run
from torch.utils._python_dispatch import TorchDispatchMode

import attnsel
from attnsel.adapters.transforms import split
from attnsel.planning.autotune import verify

pytestmark = pytest.mark.usefixtures("marked_backends")
SDPA = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize("backend", [None, "x2"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_outputs_gradients_random_state_and_backend_are_unchanged(backend, compiled):
    def seeded_step():
        torch.manual_seed(4)
        return [*step(model), torch.rand(3)]

    model = Net(models.Masked, dropout=0.25)
    model.reentrant = False
    if backend:
        attnsel.set_backend(model, backend)
    expected, classes = seeded_step(), [type(each) for each in model.modules()]
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    with attnsel.compare(model) as comparison:
        assert_close(seeded_step(), expected, 1e-5 * compiled)
    assert list(comparison.layers) == ["blocks.0.attn", "blocks.1.attn"]
    assert classes == [type(each) for each in model.modules()]
    assert attnsel.report(model).calls == ({"x2": 8} if backend else {})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"attn_mask": torch.randn(2, 4, 200, 77)},
        {"attn_mask": torch.arange(77) < 40},
    ],
    ids=["plain", "causal", "bias", "padding"],
)
def test_the_sampled_error_is_close_to_the_whole_error(options, monkeypatch):
    monkeypatch.setattr(verify, "_KEY_ELEMENTS_AT_ONCE", 1)
    layer, tensors = Layer(), random_qkv(2, 4, 200, kv_heads=2, dtype=torch.float32, device="cpu")
    options = {"enable_gqa": True} | {
        n: x[None] if n == "attn_mask" and x.dim() == 1 else x for n, x in options.items()
    }
    with attnsel.compare(layer, ["x2", "sdpa"]) as comparison:
        layer(*tensors, **options)
    whole = error(scaled_query(2)(*tensors, **options), math_attention(*tensors, **options))
    assert comparison.layers["Layer"].errors == {
        "x2": pytest.approx(whole, rel=0.1),
        "sdpa": pytest.approx(0, abs=1e-5),
    }


def slowly(*tensors, **options):
    time.sleep(0.03)
    return SDPA(*tensors, **options)


def roughly(query, key, value, **options):
    """Off by a thousandth of the largest value, and NaN above 2000."""
    peak = value.abs().max()
    return SDPA(query, key, value, **options) * torch.where(peak > 2000, torch.nan, 1 + peak / 1000)


@pytest.fixture
def layers():
    attnsel.register_backend("slow", slowly)
    attnsel.register_backend("rough", roughly, exact=False)
    return torch.nn.ModuleDict({name: Layer() for name in ("mild", "[b]harsh", "overflows")})


def run_layers(layers, training=False):
    query, key, value = random_qkv(dtype=torch.float32)
    for gain in (1, 0.01):  # the worst call counts, not the last
        for layer, peak in zip(layers.values(), (5, 100, 7136), strict=True):
            layer(query.requires_grad_(training), key, value / value.abs().max() * peak * gain)


def test_the_table_and_the_rules(layers, capsys):
    with attnsel.compare(layers, "slow,rough,flash") as comparison:
        run_layers(layers)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[2:5] == [
        ["overflows", "0.0000", "NaN!", "7136!", "<-", "largest"],
        ["[b]harsh", "0.0000", "0.1000", "100"],
        ["mild", "0.0000", "0.0050", "5"],
    ]
    assert "float32" in comparison.skipped["flash"]
    rules = comparison.rules(max_error=0.02)
    assert rules == {"mild": "rough,auto", "[b]harsh": "slow,auto", "overflows": "slow,auto"}
    attnsel.set_backend(layers, "auto", rules=rules)
    run_layers(layers)
    assert attnsel.report(layers).calls == {"rough": 2, "slow": 4}
    with pytest.warns(UserWarning, match="no backend is within 0 in 3 layers"):
        assert set(comparison.rules(max_error=0).values()) == {"slow,auto"}


def test_a_layer_in_training_gets_no_lossy_rule(layers):
    with attnsel.compare(layers, ["slow", "rough"]) as comparison:
        run_layers(layers, training=True)
    assert set(comparison.rules(max_error=1).values()) == {"slow,auto"}


def test_a_backend_that_raises_and_inputs_that_are_not_finite_are_shown():
    attnsel.register_backend("raises", lambda *_, **__: 1 / 0)
    model = Net()
    with attnsel.compare(model, ["raises", "sdpa"]) as comparison:
        model(INPUT)
        model.blocks[1](INPUT * torch.nan)
    assert "ZeroDivisionError" in comparison.skipped["raises"]
    assert str(comparison).splitlines()[2].split() == ["blocks.1.attn", "0.0000", "NaN", "inputs!"]


@torch.no_grad()
def test_it_keeps_no_activation_and_builds_no_score_matrix(monkeypatch):
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(split, "SCORES_AT_ONCE", 2**17)
    monkeypatch.setattr("attnsel.compat.state.without_dispatch_modes", torch.no_grad)
    layer, sizes = Layer(), []
    tensors = random_qkv(1, 2, 2000, 2000, 8, torch.float32, device="cpu")
    storage = weakref.ref(tensors[1].untyped_storage())
    with attnsel.compare(layer, "sdpa,fp32,math") as comparison:
        with Largest():
            layer(*tensors)
        del tensors
        gc.collect()
        assert storage() is None
    assert max(sizes) <= 2 * 64 * 2000
    assert list(comparison.skipped) == ["math"]


@torch.no_grad()
def test_rules_from_a_real_model_fit_it():
    pytest.importorskip("triton")
    model, inputs = MODELS["qwen_image"](head_dim=64, dtype=torch.bfloat16, device=DEVICE)
    plain = run(model, inputs)
    with attnsel.compare(model) as comparison:
        assert torch.equal(run(model, inputs), plain)
    for layer in comparison.layers.values():
        assert layer.errors["flash"] < 0.004 < 2 * layer.errors["int8_fp8"] < 0.1
    attnsel.set_backend(model, "auto", rules=comparison.rules(max_error=0.02))
    assert error(run(model, inputs), plain) < 0.02


def test_bad_input_is_named_and_an_error_in_the_block_restores_the_model():
    model = Net()
    with pytest.raises(KeyError), attnsel.compare(model) as comparison:
        raise KeyError
    assert type(model.blocks[0].attn) is models.Direct
    with pytest.raises(attnsel.AttnselError, match="Run the model inside"):
        comparison.rules(max_error=0.1)
    with pytest.raises(attnsel.AttnselError, match="pass a relative error"):
        comparison.rules(max_error="2%")
    with (
        pytest.raises(attnsel.AttnselError, match="no attention"),
        attnsel.compare(torch.nn.ReLU()),
    ):
        pass
