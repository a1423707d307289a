"""Gradient checkpointing, autocast and float32 LoRA."""

import gc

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
