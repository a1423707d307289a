"""Per-layer `rules` and `on_nonfinite`, in eager and compiled code."""

import pickle

import custom_models as models
import pytest
import torch
import torch.nn.functional as F
from custom_models import INPUT, Layer, Net, assert_close, step
from support import error, math_attention, random_qkv
from torch._dynamo.testing import CompileCounterWithBackend

import attnsel
from attnsel.dispatch import nonfinite

pytestmark = pytest.mark.usefixtures("marked_backends")
eager_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def backends_of(model):
    step(model)
    return [next(iter(calls)) for calls in attnsel.report(model).layers.values()]


@eager_and_compiled
def test_the_first_matching_rule_wins(compiled):
    model, counter = Net(depth=4), CompileCounterWithBackend("aot_eager")
    for block in model.blocks if compiled else ():
        block.compile(backend=counter, fullgraph=True)
    rules = {"*.1.*": "x3", "blocks.[12].attn": ["flash", "math"]}
    attnsel.set_backend(model, "x2", rules=rules)
    assert backends_of(model) == ["x2", "x3", "math", "x2"]
    assert counter.frame_count == compiled
    with attnsel.use_backend(model, "sdpa", rules={"*3*": "x3"}):
        assert backends_of(model) == ["sdpa", "sdpa", "sdpa", "x3"]
    assert backends_of(model) == ["x2", "x3", "math", "x2"]


def test_a_layers_own_name_is_a_rule_whatever_it_holds():
    model = torch.nn.ModuleDict({"a[0]": Layer()})
    attnsel.set_backend(model, "x2", rules={"a[0]": "math"})
    model["a[0]"](*random_qkv())
    assert attnsel.report(model).calls == {"math": 1}


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"rules": {"block.*.attn": "sdpa"}}, {}, r"matches no .* Did you mean 'blocks\.\*\.attn'"),
        ({"rules": {"*": "sdap"}}, {}, r"'sdap' in the rule '\*'. Did you mean 'sdpa'"),
        ({"rules": ["*=sdpa"]}, {}, "pass a dict"),
        ({"rules": {"*.1.*": "flash"}, "mask": True}, {}, r"flash cannot run blocks\.\*\.attn"),
        ({"on_nonfinite": "ignore"}, {}, "pass 'retry', 'raise' or None"),
        ({}, {"ATTNSEL_RULES": "sdpa"}, "'sdpa' in ATTNSEL_RULES is not a rule"),
        ({}, {"ATTNSEL_RULES": "*="}, "No backend is named in ATTNSEL_RULES"),
        ({}, {"ATTNSEL_ON_NONFINITE": "1"}, "set it to retry, raise or none"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, variables, message, monkeypatch):
    model = Net()
    attnsel.set_backend(model, "x2")
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.set_backend(model, "math", **options)
    assert backends_of(model) == ["x2", "x2"]


def test_the_variable_replaces_the_rules_however_windows_leaves_it(monkeypatch, caplog):
    monkeypatch.setenv("ATTNSEL_RULES", '" Blocks.0.* = Flash, MATH ; *.2.attn=x3;" ')
    model = Net(depth=3)
    attnsel.set_backend(model, "x2", rules={"*": "sdpa"})
    assert backends_of(model) == ["math", "x2", "x3"]
    assert "replaces the program's rules" in caplog.text


def overflows_on_large_queries(query, *rest, **options):
    return F.scaled_dot_product_attention(query, *rest, **options) * torch.where(
        query.abs().max() > 20, torch.inf, 1
    )


def fragile_net(compiled, reentrant=None, **options):
    attnsel.register_backend("fragile", overflows_on_large_queries)
    model, plain = Net(depth=3), Net(depth=3)
    for each in (model, plain):
        each.blocks[1].attn.qkv.bias.data[0] = 30
    model.reentrant = reentrant
    attnsel.set_backend(model, "fragile", **options)
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    return model, plain


@eager_and_compiled
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_retry_gives_the_plain_models_gradients_and_is_counted(compiled, reentrant):
    model, plain = fragile_net(compiled, reentrant, on_nonfinite="retry")
    assert_close(step(model), step(plain), 1e-3)
    report, passes = attnsel.report(model), 1 if reentrant is None else 2
    assert report.retries == {"blocks.1.attn": passes}
    assert report.calls == {"fragile": 3 * passes, "fp32": passes}
    assert "Retried in fp32: blocks.1.attn" in str(report)


@eager_and_compiled
def test_retry_sees_the_tensors_from_before_a_float16_autocast(compiled):
    layer, (query, key, value) = Layer(), random_qkv(dtype=torch.float32, device="cpu")
    attnsel.set_backend(layer, "flash", on_nonfinite="retry")
    if compiled:
        layer.compile(backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.float16):
        output = layer(query.requires_grad_(), key + 7e4, value)
    assert output.dtype == torch.float16
    pairs = [
        [x, *torch.autograd.grad(x.sum(), query)]
        for x in (output, math_attention(query, key, value))
    ]
    assert error(pairs[0][0], pairs[1][0]) < 0.05
    assert pairs[0][1].isfinite().all()


def test_a_retry_that_does_not_help_is_reported():
    model, _ = fragile_net(False, on_nonfinite="retry")
    assert model(INPUT * torch.nan).isnan().all()
    assert "Still not finite after the retry: 3" in str(attnsel.report(model))


@eager_and_compiled
def test_raise_names_the_first_bad_layer_and_judges_its_inputs(compiled, monkeypatch):
    monkeypatch.setenv("ATTNSEL_ON_NONFINITE", '"Raise"')
    model, _ = fragile_net(compiled)
    with pytest.raises(attnsel.NonFiniteError) as caught:
        model(INPUT)
    assert pickle.loads(pickle.dumps(caught.value)).layer == "blocks.1.attn"
    assert caught.match(r"blocks.1.attn gave NaN or infinity on fragile. Its inputs were finite")
    assert caught.match(r"query +float32, from -\d\.\d+ to 3\d\.\d+\n")

    model.blocks[0].attn.qkv.bias.data[3] = torch.nan
    with pytest.raises(attnsel.NonFiniteError, match="already non-finite") as caught:
        model(INPUT)
    assert caught.value.layer == "blocks.0.attn"
    assert caught.match("12 of 96 values NaN or infinite")


def test_hidden_keys_are_not_blamed():
    model, _ = fragile_net(False)
    model = Net(models.Masked, mask=torch.ones(6, 6).tril().log())
    model.blocks[0].attn.qkv.bias.data[0] = 30
    attnsel.set_backend(model, "fragile", on_nonfinite="raise")
    with pytest.raises(attnsel.NonFiniteError, match="inputs were finite"):
        model(INPUT)


def test_off_it_looks_at_no_output(monkeypatch):
    monkeypatch.delattr(nonfinite, "is_finite")
    assert not fragile_net(False)[0](INPUT).isfinite().all()


def nan_in_backward(query, *rest, **options):
    query = query.clone()
    if query.requires_grad:
        query.register_hook(lambda gradient: gradient * torch.nan)
    return F.scaled_dot_product_attention(query, *rest, **options)


def net_with_a_bad_backward(compiled, reentrant, reaction, **settings):
    attnsel.register_backend("bad", nan_in_backward)
    model = Net(models.Masked, **settings)
    model.reentrant = reentrant
    attnsel.set_backend(model, "math", rules={"*.1.*": "bad"}, on_nonfinite=reaction)
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    return model


@eager_and_compiled
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_raise_names_the_layer_whose_backward_gave_nan(compiled, reentrant):
    with pytest.raises(attnsel.NonFiniteError, match="in its backward on bad") as caught:
        step(net_with_a_bad_backward(compiled, reentrant, "raise"))
    assert caught.value.layer == "blocks.1.attn"


@eager_and_compiled
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_retry_mends_a_backward(compiled, reentrant):
    mask = torch.rand(6, 6) < 0.7
    model = net_with_a_bad_backward(compiled, reentrant, "retry", mask=mask)
    assert_close(step(model), step(Net(models.Masked, mask=mask)))
    assert attnsel.report(model).retries == {"blocks.1.attn": 1}


def test_a_backward_with_dropout_cannot_be_retried():
    with pytest.raises(attnsel.NonFiniteError, match=r'Pass rules=\{"blocks.1.attn": "fp32"\}'):
        step(net_with_a_bad_backward(False, None, "retry", dropout=0.5))


@pytest.mark.parametrize("reaction", ["raise", "retry"])
def test_a_gradient_that_arrives_infinite_is_left_for_the_loss_scaler(reaction):
    model = Net()
    attnsel.set_backend(model, "math", on_nonfinite=reaction)
    (model(INPUT).sum() * torch.inf).backward()
    assert not model.blocks[0].attn.qkv.weight.grad.isfinite().any()
    assert attnsel.report(model).retries == {}


@pytest.mark.parametrize(
    "typed",
    [
        "*.0.attn=math,sdpa,*.1.attn=fp32",
        "# exact\r\n*.0.attn = math, sdpa  # the first\r\n\r\n*.1.attn=fp32,\r\n",
        "'*.0.attn=MATH,sdpa'; \"*.1.attn=fp32\";",
    ],
)
def test_rules_as_users_type_them(typed, monkeypatch):
    monkeypatch.setenv("ATTNSEL_RULES", typed)
    model = Net()
    attnsel.set_backend(model, "sdpa")
    model(INPUT)
    assert list(attnsel.report(model).layers.values()) == [{"math": 1}, {"fp32": 1}]


@pytest.mark.parametrize(
    ("typed", "message"),
    [("*.attn2=fp32;*=math", "matches no attention layer"), ("*=math;*.1.*=fp32", "has no effect")],
)
def test_a_rule_that_does_nothing_here_is_named_and_the_model_runs(typed, message, monkeypatch):
    monkeypatch.setenv("ATTNSEL_RULES", typed)
    model = Net()
    with pytest.warns(UserWarning, match=message):
        attnsel.set_backend(model, "sdpa")
    model(INPUT)
    assert attnsel.report(model).calls == {"math": 2}
