"""`return_lse` in training, under transforms and in a routed layer. See also test_contract.py."""

import pytest
import torch
from support import DEVICE, error, math_attention, math_lse, random_qkv, scaled_query
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnsel


def in_two_halves(query, key, value, mask=None, **options):
    """Attention over each half of the keys, merged by log-sum-exp."""
    masks = [None, None] if mask is None else mask.chunk(2, -1)
    halves = list(zip(key.chunk(2, 2), value.chunk(2, 2), masks, strict=True))
    found = [attnsel.attention(query, *half, return_lse=True, **options) for half in halves]
    outs, lses = map(torch.stack, zip(*found, strict=True))
    return (outs * lses.softmax(0)[..., None]).sum(0)


class Layer(nn.Module):
    def forward(self, query, key, value):
        return in_two_halves(query, key, value)


def leaves(dtype=torch.float32):
    return [x.requires_grad_() for x in random_qkv(dtype=dtype)]


def assert_trains_as_one_call(output, tensors, limit=1e-5):
    expected = math_attention(*tensors)
    assert error(output, expected) < limit
    for each in tensors:
        each.grad = None
    output.square().sum().backward()
    wanted = torch.autograd.grad(expected.square().sum(), tensors)
    assert max(error(x.grad, y) for x, y in zip(tensors, wanted, strict=True)) < limit


@pytest.mark.parametrize("backend", ["auto", "fast", "math", "fp32"])
def test_merged_halves_train_as_the_whole_does(backend):
    tensors = leaves()
    assert_trains_as_one_call(in_two_halves(*tensors, backend=backend), tensors)


def test_the_backward_keeps_the_forwards_autocast():
    tensors = leaves()
    with torch.autocast(DEVICE, torch.bfloat16):
        output = in_two_halves(*tensors, backend="flash")
    assert_trains_as_one_call(output, tensors, 0.02)


def test_a_learned_mask_gets_its_gradient():
    tensors = [*leaves(), torch.randn(2, 50, 77, device=DEVICE, requires_grad=True)]
    assert_trains_as_one_call(in_two_halves(*tensors), tensors)


@pytest.mark.parametrize("how", ["eager", "reentrant", "non-reentrant", "compiled", "guarded"])
def test_it_runs_on_its_layers_backend(how):
    layer, tensors = Layer(), leaves()
    attnsel.set_backend(layer, "math", on_nonfinite="raise" if how == "guarded" else None)
    if "reentrant" in how:
        output = checkpoint(layer, *tensors, use_reentrant=how == "reentrant")
    else:
        output = (torch.compile(layer, backend="aot_eager") if how == "compiled" else layer)(
            *tensors
        )
    assert_trains_as_one_call(output, tensors)
    assert attnsel.report(layer).calls == {"math": 4 if "reentrant" in how else 2}


def test_an_unused_log_sum_exp_costs_no_second_call():
    out, lse = attnsel.attention(*leaves(), backend="math", return_lse=True)
    products = []
    for used in (out, out + lse[..., None]):
        with FlopCounterMode(display=False) as counter:
            used.sum().backward(retain_graph=True)
        products.append(counter.get_total_flops())
    assert 0 < products[0] < 0.7 * products[1]


def test_on_nonfinite_sees_its_gradient(monkeypatch):
    monkeypatch.setenv("ATTNSEL_ON_NONFINITE", "raise")
    tensors = [x.requires_grad_() for x in random_qkv(dtype=torch.float16)]
    _, lse = attnsel.attention(*tensors, backend="sdpa", return_lse=True)
    with pytest.raises(attnsel.NonFiniteError, match="backward"):
        lse.backward(torch.full_like(lse, 1e7))


def test_torch_func_can_differentiate_it_twice_and_create_graph_is_refused():
    query, key, value = random_qkv(queries=3, keys=5, dim=8, dtype=torch.float32)

    def lse_of(query):
        return attnsel.attention(query, key, value, return_lse=True)[1]

    def curvature(function):
        return torch.func.grad(lambda x: torch.func.grad(lambda y: function(y).sum())(x).sum())

    expected = curvature(lambda query: math_lse(query, key))(query)
    assert error(curvature(lse_of)(query), expected) < 1e-4
    query.requires_grad_()
    with pytest.raises(attnsel.UnsupportedError, match="no second derivatives"):
        torch.autograd.grad(lse_of(query).sum(), query, create_graph=True)


def test_a_backend_without_one_is_refused_and_a_list_passes_over_it():
    attnsel.register_backend("x2", scaled_query(2))
    query, key, value = random_qkv()
    with pytest.raises(attnsel.UnsupportedError, match=r'(?s)x2 returns none.*\["x2", "sdpa"\]'):
        attnsel.attention(query, key, value, backend="x2", return_lse=True)
    lse = attnsel.attention(query, key, value, backend=["x2", "sdpa"], return_lse=True)[1]
    assert error(lse, math_lse(query, key)) < 1e-3
