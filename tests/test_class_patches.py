"""A routed layer behaves as its class does now, whatever torch or a library does to it."""

import copy
import pickle
from unittest import mock

import custom_models as models
import pytest
import torch
import torch.nn.functional as F
from custom_models import INPUT, Net, assert_close, step, step_with_scaled_query
from support import ScaledQuery
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import attnsel

pytestmark = [
    pytest.mark.usefixtures("marked_backends"),
    pytest.mark.filterwarnings("error:attnsel"),
]


@pytest.fixture
def kind():
    class Layer(nn.Module):
        def attend(self, x):
            return F.scaled_dot_product_attention(x, x, x)

        def forward(self, x):
            return self.attend(x)

    return Layer


def on_x2(layer):
    attnsel.set_backend(layer, "x2")
    return layer


def under_x2(layer):
    with ScaledQuery(2):
        return layer(INPUT)


@pytest.mark.parametrize("method", ["forward", "attend", "__call__"])
@pytest.mark.parametrize("through", ["the class", "type(layer)"])
def test_a_patch_that_wraps_the_method_reaches_every_instance_and_outlasts_a_reset(
    kind, through, method
):
    before, layer = kind()(INPUT), on_x2(kind())
    owner = kind if through == "the class" else type(layer)
    original = getattr(owner, method)
    setattr(owner, method, lambda self, x: original(self, x) + 1)
    assert_close(kind()(INPUT), before + 1)
    assert_close([layer(INPUT), on_x2(kind())(INPUT)], [under_x2(kind())] * 2)
    attnsel.reset_backend(layer)
    assert_close(layer(INPUT), before + 1)


@pytest.mark.parametrize("through", ["the class", "type(layer)"])
@pytest.mark.parametrize("method", ["forward", "__call__"])
def test_a_patch_can_be_undone(kind, through, method):
    expected, layer = under_x2(kind()), on_x2(kind())
    causal = lambda self, x: F.scaled_dot_product_attention(x, x, x, is_causal=True)  # noqa: E731
    with mock.patch.object(kind if through == "the class" else type(layer), method, causal):
        assert not torch.allclose(layer(INPUT), expected, atol=0.1)
    assert_close([layer(INPUT), under_x2(kind())], [expected] * 2)


def test_a_class_that_gains_attention_is_found_by_the_next_set_backend():
    class Idle(nn.Module):
        def forward(self, x):
            return x

    model = on_x2(nn.Sequential(Idle(), models.Direct()))
    Idle.forward = lambda self, x: models.helper(x)
    on_x2(model)(INPUT)
    assert attnsel.report(model).calls == {"x2": 2}


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_forward_that_replaces_the_classes_is_routed(kind, order):
    layer = kind() if order == "before" else on_x2(kind())
    layer.forward = lambda x: models.helper(x) + 1
    assert_close((on_x2(layer) if order == "before" else layer)(INPUT), under_x2(kind()) + 1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_function_named_forward_is_not_taken_for_an_autograd_function(reentrant):
    def forward(x):
        return models.helper(x)

    class Layer(models.Direct):
        def forward(self, x):
            return self.out(forward(self.qkv(x).requires_grad_()))

    model = on_x2(Net(Layer))
    model.reentrant = reentrant
    assert_close(step(model), step_with_scaled_query(Net(Layer)))


def test_a_compiled_layer_may_set_its_own_attributes():
    class Counting(models.Direct):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    layer = on_x2(Counting())
    output = torch.compile(layer, backend="aot_eager", fullgraph=True)(INPUT)
    assert torch.equal(layer.last, output)


@pytest.mark.parametrize("order", ["before", "after"])
def test_parametrizations_come_and_go(order):
    def normed(layer):
        return parametrizations.weight_norm(layer, "in_proj_weight")

    def run(layer):
        return layer(INPUT, INPUT, INPUT, need_weights=False)[0]

    plain = nn.MultiheadAttention(8, 2)
    marked, layer = run(on_x2(copy.deepcopy(plain))), copy.deepcopy(plain)
    layer = on_x2(normed(layer)) if order == "before" else normed(on_x2(layer))
    clone = copy.deepcopy(layer)
    assert_close(run(clone), marked)
    attnsel.reset_backend(clone)
    parametrize.remove_parametrizations(layer, "in_proj_weight")
    assert_close(run(layer), marked)
    attnsel.reset_backend(layer)
    assert_close([run(layer), run(clone)], [run(plain)] * 2)
    assert type(layer) is nn.MultiheadAttention


def test_instances_of_one_class_keep_sharing_one_for_block_swappers():
    class Apply(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    model = on_x2(nn.Sequential(Apply(models.helper), Apply(torch.sin)))
    model(INPUT)
    assert type(model[0]) is type(model[1])
    assert attnsel.report(model).layers == {"0": {"x2": 1}}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_until_a_reset():
    layer = on_x2(models.Direct())
    with pytest.raises(attnsel.AttnselError, match="reset_backend"):
        torch.jit.script(layer)
    attnsel.reset_backend(layer)
    assert_close(torch.jit.script(layer)(INPUT), layer(INPUT))


def test_a_model_that_was_pickled_before_its_first_pass_runs():
    model = nn.Sequential(models.Direct())
    loaded = pickle.loads(pickle.dumps(on_x2(copy.deepcopy(model))))
    assert_close(checkpoint(loaded, INPUT, use_reentrant=False), model(INPUT))
