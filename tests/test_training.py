"""Gradient checkpointing, autocast and float32 LoRA."""

import gc
import itertools

import custom_models as models
import pytest
import torch
from custom_models import INPUT, Net, assert_close, gradients, loss_of, step, step_with_scaled_query
from support import scaled_query
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnsel

pytestmark = pytest.mark.usefixtures("marked_backends")
both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])


def checkpointed(reentrant, attention=models.Direct):
    model = Net(attention)
    model.reentrant = reentrant
    return model


@both_kinds
def test_the_recompute_of_a_block_is_routed(reentrant):
    model = checkpointed(reentrant)
    attnsel.set_backend(model, "x2")
    assert_close(step(model), step_with_scaled_query(Net()))
    assert attnsel.report(model).calls == {"x2": 4}


@both_kinds
@pytest.mark.parametrize("outer", [None, True, False])
def test_the_recompute_of_a_method_is_routed(reentrant, outer):
    model = Net(models.CheckpointsMethod, reentrant=reentrant)
    model.reentrant = outer
    attnsel.set_backend(model, "x2")
    assert_close(step(model), step_with_scaled_query(Net()))


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpointed_function_is_refused_in_training_only(reentrant):
    model = Net(models.CheckpointsFunction, reentrant=reentrant)
    attnsel.set_backend(model, "x2")
    with pytest.raises(attnsel.UnsupportedError, match=r"(?s)blocks\.0\.attn.*Checkpoint a module"):
        model(INPUT)
    with torch.no_grad():
        model(INPUT)
    assert attnsel.report(model).calls == {"x2": 2}


@both_kinds
@pytest.mark.parametrize(("first", "then"), [("x2", "x3"), ("x2", None), (None, "x3")])
def test_a_recompute_uses_the_backend_of_its_forward(reentrant, first, then):
    model = checkpointed(reentrant)
    if first:
        attnsel.set_backend(model, first)
    loss = loss_of(model)
    attnsel.set_backend(model, then) if then else attnsel.reset_backend(model)
    assert_close(gradients(model, loss), step_with_scaled_query(Net(), 2 if first else 1))
    del loss
    gc.collect()
    assert (type(model.blocks[0].attn) is models.Direct) == (then is None)


@both_kinds
def test_one_backward_through_two_backends(reentrant):
    def run(model):
        losses = []
        for name in ("x2", "x3"):
            with attnsel.use_backend(model, name):
                losses.append(loss_of(model))
        return gradients(model, sum(losses))

    assert_close(run(checkpointed(reentrant)), run(Net()))


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_lossy_backend_gets_no_part_of_training_but_all_of_sampling(reentrant):
    attnsel.register_backend("lossy", scaled_query(3), exact=False)
    model = checkpointed(reentrant)
    attnsel.set_backend(model, ["lossy", "x2"])
    assert_close(step(model), step_with_scaled_query(Net()))
    assert attnsel.report(model).calls == {"x2": 4}
    with torch.no_grad():
        model(INPUT)
    assert attnsel.report(model).calls == {"x2": 4, "lossy": 2}


@both_kinds
def test_frozen_attention_in_a_checkpoint_repeats_its_choice(reentrant):
    attnsel.register_backend("lossy", scaled_query(3), exact=False)
    layer, weight = models.Direct().requires_grad_(False), torch.ones((), requires_grad=True)
    attnsel.set_backend(layer, ["lossy", "x2"])
    output = checkpoint(lambda w: layer(INPUT) * w, weight, use_reentrant=reentrant).sum()
    output.backward()
    assert_close(weight.grad, output.detach())


@pytest.mark.parametrize("style", ["context", "setup_context"])
def test_a_trainers_own_checkpoint_function(style):
    class Rerun(torch.autograd.Function):
        @staticmethod
        def backward(saved, gradient):
            x = saved.x.detach().requires_grad_()
            with torch.enable_grad():
                return torch.autograd.grad(model(x), x, gradient)

    class WithContext(Rerun):
        @staticmethod
        def forward(saved, x):
            saved.x = x
            return model(x)

    class WithSetup(Rerun):
        @staticmethod
        def forward(x):
            return model(x)

        @staticmethod
        def setup_context(saved, inputs, output):
            saved.x = inputs[0]

    attnsel.register_backend("lossy", scaled_query(3), exact=False)
    model, x = Net(), INPUT.clone().requires_grad_()
    attnsel.set_backend(model, ["lossy", "x2"])
    outputs = [model(x), (WithContext if style == "context" else WithSetup).apply(x)]
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in outputs))


class Lora(nn.Module):
    """Leaves its result in float32, as hand-written adapters often do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.lora_down, self.lora_up = base, nn.Linear(8, 2), nn.Linear(2, 8)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            update = self.lora_up(self.lora_down(x.float()))
        return self.base(x) + update


@pytest.fixture
def with_lora():
    layer = models.Direct().bfloat16()
    layer.qkv = Lora(layer.qkv)
    return nn.ModuleDict({"attn": layer})


def test_float32_lora_on_flash_is_refused_by_name_outside_autocast(with_lora):
    attnsel.set_backend(with_lora, "flash")
    with pytest.raises(attnsel.UnsupportedError) as refusal:
        with_lora.attn(INPUT.bfloat16())
    assert str(refusal.value).splitlines() == [
        "flash cannot run attn:",
        "  - query, key and value are float32 and autocast is off; "
        "flash needs float16 or bfloat16.",
        "    This layer has float32 weights: qkv.lora_down, qkv.lora_up.",
        '    Run under torch.autocast("cpu", torch.bfloat16), '
        "or keep the model and any LoRA in bfloat16.",
        "These can run it: fp32, math, sdpa, x2, x3.",
    ]


def test_float32_lora_on_flash_trains_under_autocast(with_lora):
    def lora_gradient():
        with torch.autocast("cpu", torch.bfloat16):
            output = with_lora.attn(INPUT.bfloat16())
        return torch.autograd.grad(output.sum(), with_lora.attn.qkv.lora_up.weight)

    expected = lora_gradient()
    attnsel.set_backend(with_lora, "flash", mask=False, autocast=torch.bfloat16, training=True)
    assert_close(lora_gradient(), expected, 0.02)
    assert attnsel.report(with_lora).calls == {"flash": 1}


def test_declaring_no_autocast_finds_an_adapter_that_lives_outside_the_model():
    model = Net().bfloat16()
    projection = model.blocks[1].attn.qkv
    projection.forward = Lora(projection.forward).forward
    with pytest.raises(attnsel.UnsupportedError, match=r"blocks\.1\.attn\.qkv\.lora_down"):
        attnsel.set_backend(model, "flash", autocast=False)


def test_peft_adapters_are_no_reason_to_refuse():
    import peft

    model = peft.get_peft_model(Net().bfloat16(), peft.LoraConfig(r=2, target_modules=["qkv"]))
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    attnsel.set_backend(model, "flash", autocast=False, training=True)
    model(INPUT.bfloat16()).sum().backward()
    assert attnsel.report(model).calls == {"flash": 2}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_declared_training_keeps_frozen_layers_exact(reentrant, compiled):
    attnsel.register_backend("lossy", scaled_query(3), exact=False)
    model, weight = (
        checkpointed(reentrant).requires_grad_(False),
        torch.ones((), requires_grad=True),
    )
    attnsel.set_backend(model, ["lossy", "x2"], training=True)
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    (model(INPUT) * weight).sum().backward()
    assert attnsel.report(model).calls == {"x2": 2}
    with torch.no_grad():
        model.eval()(INPUT)
    assert attnsel.report(model).calls == {"x2": 2, "lossy": 2}


@both_kinds
def test_a_call_without_gradients_inside_a_checkpoint_is_repeated_too(reentrant):
    def gradient(then):
        def gated(x):
            with torch.no_grad():
                gate = layer(x)
            return (x * gate).sin()

        attnsel.set_backend(layer, "x2")
        output = checkpoint(gated, x, use_reentrant=reentrant)
        attnsel.set_backend(layer, then)
        x.grad = None
        output.sum().backward()
        return x.grad

    layer, x = models.Direct(), INPUT.clone().requires_grad_()
    assert_close(gradient("x3"), gradient("x2"))


@both_kinds
@pytest.mark.parametrize("outside", [None, "x3"])
def test_a_backend_that_changes_inside_a_checkpoint(reentrant, outside):
    def twice(x):
        x = layer(x)
        with attnsel.use_backend(layer, "x2"):
            return layer(x).sin()

    layer, x = models.Direct(), INPUT.clone().requires_grad_()
    attnsel.set_backend(layer, outside) if outside else None
    (expected,) = torch.autograd.grad(twice(x).sum(), x)
    checkpoint(twice, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, expected)


@both_kinds
def test_a_retained_graph_is_recomputed_alike_after_a_reset(reentrant):
    model = checkpointed(reentrant)
    attnsel.set_backend(model, "x2")
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    attnsel.reset_backend(model)
    model.zero_grad()
    assert_close(gradients(model, loss), step_with_scaled_query(Net()))


@both_kinds
def test_a_forward_from_before_set_backend_is_recomputed_on_torch(reentrant):
    model = checkpointed(reentrant)
    loss = loss_of(model)
    attnsel.set_backend(model, "x2")
    loss_of(model)
    assert_close(gradients(model, loss), step(Net()))


@both_kinds
@pytest.mark.parametrize("failures", [1, 99], ids=["once", "always"])
def test_a_launch_that_fails_inside_a_checkpoint_leaves_no_trace(reentrant, failures):
    def no_plans(query, *arguments, **options):
        if next(attempts) < failures:
            torch.nn.functional.dropout(query.sin(), 0.5)
            raise RuntimeError("No execution plans support the graph.")
        return torch.nn.functional.scaled_dot_product_attention(query, *arguments, **options)

    def trained(backend):
        model = Net(models.Masked, dropout=0.25)
        model.reentrant = reentrant
        attnsel.set_backend(model, backend)
        return step(model), attnsel.report(model)

    attempts = itertools.count()
    attnsel.register_backend("no_plans", no_plans)
    actual, report = trained("no_plans,math")
    assert_close(actual, trained("math")[0])
    assert report.calls == ({"math": 2, "no_plans": 2} if failures == 1 else {"math": 4})
    assert "No execution plans" in report.skipped[0].reason


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_bias_that_starts_as_zeros_in_a_reentrant_checkpoint(dropout):
    """Its first pass cannot see that the bias is learned, and the bias looks like padding."""

    def attend(value, bias):
        return attnsel.attention(query, key, value, bias + padding, dropout, backend="sdpa")

    query, key, value = torch.randn(3, 2, 4, 256, 32)
    bias, padding = torch.zeros(256, 256, requires_grad=True), (torch.arange(256) < 99).log()
    output = checkpoint(attend, value.requires_grad_(), bias, use_reentrant=True)
    output.backward(output.detach())
    assert_close((value.grad * value).sum() / output.square().sum(), torch.ones(()))
    assert bias.grad[:, :99].abs().min() > 0


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_compiled_blocks_whose_activations_are_offloaded(reentrant, compiler):
    model = checkpointed(reentrant)
    attnsel.set_backend(model, "x2")
    for block in model.blocks:
        block.compile(backend=compiler, fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        loss = loss_of(model)
        actual = gradients(model, loss)
    assert_close(actual, step_with_scaled_query(Net()))


@pytest.mark.parametrize("then", [None, "x3"])
def test_a_compiled_block_that_checkpoints_its_own_method_around_a_graph_break(then):
    class Breaking(models.CheckpointsMethod):
        _forward = models.BreaksGraph.forward

    model = Net(Breaking, reentrant=False)
    attnsel.set_backend(model, "x2")
    for block in model.blocks:
        block.compile(backend="aot_eager")
    loss = loss_of(model)
    attnsel.set_backend(model, then) if then else None
    assert_close(gradients(model, loss), step_with_scaled_query(Net()))
