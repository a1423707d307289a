"""torch.compile: the same outputs, gradients, refusals and report as in eager code."""

import custom_models as models
import pytest
import torch
from custom_models import INPUT, Net, assert_close, step, step_with_scaled_query
from support import (
    DEVICE,
    LOSSY_ERROR,
    error,
    every_backend,
    math_attention,
    random_qkv,
    run_python,
)
from torch._dynamo.testing import CompileCounterWithBackend

import attnsel

pytestmark = pytest.mark.usefixtures("marked_backends")


def compiled(model, part="model", **options):
    options = {"backend": "aot_eager", "fullgraph": True} | options
    parts = {"model": [model], "blocks": model.blocks, "layers": [b.attn for b in model.blocks]}
    for each in parts[part]:
        each.compile(**options)
    return model


@pytest.mark.parametrize("part", ["model", "blocks", "layers"])
@pytest.mark.parametrize("reentrant", [None, False], ids=["stored", "checkpointed"])
def test_training_step(part, reentrant):
    if (part, reentrant) == ("model", False) and torch.__version__ < "2.8":
        pytest.skip("torch 2.7 breaks the graph at a checkpoint")
    model = Net()
    model.reentrant = reentrant
    attnsel.set_backend(model, "x2")
    assert_close(step(compiled(model, part)), step_with_scaled_query(Net()))
    assert attnsel.report(model).calls == {"x2": 2 if reentrant is None else 4}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("style", ["Direct", "MultiHead", "Nested", "CallsAttnsel"])
def test_compiled_equals_eager(style, backend):
    eager, model = (Net(getattr(models, style)) for _ in range(2))
    for each in (eager, model):
        attnsel.set_backend(each, "x2")
    assert_close(step(compiled(model, backend=backend)), step(eager))
    assert attnsel.report(model).layers == attnsel.report(eager).layers


def test_inputs_that_the_compiler_recomputes_are_handed_back():
    model = Net()
    attnsel.set_backend(model, "x2")
    with torch._functorch.config.patch(activation_memory_budget=0.4):
        assert_close(step(compiled(model, backend="inductor")), step_with_scaled_query(Net()))


def test_identical_blocks_compile_once_and_a_switch_compiles_nothing():
    model, counter = Net(depth=12), CompileCounterWithBackend("aot_eager")
    attnsel.set_backend(model, "x2")
    compiled(model, "blocks", backend=counter)
    with torch.no_grad():
        model(INPUT)
        with attnsel.use_backend(model, "x3"):
            model(INPUT)
            assert attnsel.report(model).calls == {"x3": 12}
    assert counter.frame_count == 1


@pytest.mark.parametrize("part", ["model", "blocks", "layers"])
def test_set_and_reset_after_compiling(part):
    model = compiled(Net(), part)
    plain = step(model)
    attnsel.set_backend(model, "x2")
    assert_close(step(model), step_with_scaled_query(Net()))
    attnsel.reset_backend(model)
    assert_close(step(model), plain)


def test_a_graph_break_inside_a_layer():
    model = compiled(Net(models.BreaksGraph), fullgraph=False)
    attnsel.set_backend(model, "x2")
    for _ in range(2):
        assert_close(step(model), step_with_scaled_query(Net()))


def test_a_compiled_helper_inside_an_eager_layer():
    helper = torch.compile(models.helper, backend="aot_eager")

    class Layer(models.Direct):
        def forward(self, x):
            return self.out(helper(self.qkv(x)[:, None])[:, 0])

    model = Net(Layer)
    attnsel.set_backend(model, "x2")
    assert_close(step(model), step_with_scaled_query(Net()))


def test_masks_are_judged_when_compiled_code_runs():
    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool)
    mask[1, :, :, 2:4] = False
    eager, model = (Net(models.Masked, mask=mask) for _ in range(2))
    attnsel.set_backend(compiled(model), "flash")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(step(model), step(eager), 0.05)
        mask[0, 0, 0, 0] = False  # now it is made of blocks
        assert_close(step(model), step(eager), 0.05)
        mask[0, 0].fill_diagonal_(False)
        with pytest.raises(attnsel.UnsupportedError, match=r"flash cannot run blocks\.0\.attn"):
            step(model)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 breaks the graph at a checkpoint")
def test_dropout_is_repeated_by_a_compiled_checkpoint():
    results = []
    for reentrant in (None, False):
        model = Net(models.Masked, dropout=0.5)
        model.reentrant = reentrant
        attnsel.set_backend(model, "math")
        compiled(model)
        torch.manual_seed(3)
        results.append(step(model))
    assert_close(*results)


@pytest.mark.parametrize("name", every_backend())
def test_attention_compiles_on_every_backend_for_any_length(name, plain_int8):
    training, counter = (
        not attnsel.check(name, training=True),
        CompileCounterWithBackend("aot_eager"),
    )
    function = torch.compile(attnsel.attention, backend=counter, fullgraph=True, dynamic=True)
    compiles = []
    for keys in (77, 90):
        tensors = [x.requires_grad_(training) for x in random_qkv(keys=keys)]
        mask = torch.rand(2, 1, 1, keys, device=DEVICE) < 0.7
        actual, expected = function(*tensors, mask, backend=[name]), math_attention(*tensors, mask)
        assert error(actual, expected) < LOSSY_ERROR.get(name, 0.01)
        if training:
            pairs = [torch.autograd.grad(x.square().sum(), tensors) for x in (actual, expected)]
            assert max(map(error, *pairs)) < LOSSY_ERROR.get(name, 0.02)
        compiles.append(counter.frame_count)
    assert compiles[0] == compiles[1]


def test_first_use_of_attention_may_be_inside_compiled_code():
    program = """
import torch, attnsel
x = torch.ones(1, 1, 2, 8)
run = torch.compile(lambda x: attnsel.attention(x, x, x), backend="aot_eager", fullgraph=True)
print(run(x).sum().item())
"""
    result = run_python("-c", program)
    assert result.stdout.strip() == "16.0", result.stderr


@torch.no_grad()
def test_a_layer_whose_class_is_allowed_in_the_graph():
    """As diffusers' Attention is, in SDXL."""
    model = Net(torch.compiler.allow_in_graph(type("Allowed", (models.Direct,), {})))
    attnsel.set_backend(model, "math")
    assert_close(compiled(model)(INPUT), Net()(INPUT))
    assert attnsel.report(model).calls == {"math": 2}
