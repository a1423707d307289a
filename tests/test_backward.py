"""A backward has its forward's mask and layout, and stays right when logits are huge."""

import pytest
import torch
from custom_models import Layer
from support import DEVICE, error, every_backend, math_attention, random_qkv, results
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.adapters.transforms import split

EXACT = [*every_backend(exact_only=True), "auto"]


def routed(backend, **options):
    layer = Layer()
    attnsel.set_backend(layer, backend, **options)
    return layer


def overflowing(query, *arguments, **options):
    query = query.clone()
    query.register_hook(lambda gradient: gradient * torch.inf)
    return sdpa(query, *arguments, **options)


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        ("math", "in chunks"),
        ("fp32", "in chunks"),
        ("auto", "create_graph"),
        ("overflowing", "retried"),
        ("flash", "padded"),
        ("int8_train", "padded"),
        ("sdpa", "log-sum-exp"),
    ],
)
def test_a_mask_that_is_changed_after_the_forward(backend, how, monkeypatch, plain_int8):
    monkeypatch.setattr(split, "SCORES_AT_ONCE", 1000)
    attnsel.register_backend("overflowing", overflowing)
    if attnsel.check(backend):
        pytest.skip(f"{backend} is not available")
    tensors = [
        x.requires_grad_() for x in random_qkv(value_dim=64 // (1 + (how == "create_graph")))
    ]
    mask = torch.rand(2, 1, 1 if how == "padded" else 50, 77, device=DEVICE) < 0.5
    if how == "log-sum-exp":
        out, lse = attnsel.attention(*tensors, mask, backend=backend, return_lse=True)
        out, tensors = lse, tensors[:2]
    else:
        out = routed(backend, on_nonfinite="retry" if how == "retried" else None)(*tensors, mask)
    gradient, create_graph = torch.randn_like(out), how == "create_graph"
    before = torch.autograd.grad(out, tensors, gradient, True, create_graph)
    mask.fill_(True)
    after = torch.autograd.grad(out, tensors, gradient, True, create_graph)
    assert max(map(error, after, before)) < 0.005


@pytest.mark.parametrize("unpack", ["contiguous", "channels first"])
@pytest.mark.parametrize("form", ["none", "padding", "bias"])
@pytest.mark.parametrize("name", [*EXACT, "int8_train"])
def test_saved_tensors_that_come_back_in_another_layout(name, form, unpack, plain_int8):
    def restore(x):
        return x.contiguous() if unpack == "contiguous" or x.dim() < 2 else x.mT.contiguous().mT

    def offloaded(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, restore):
            return attnsel.attention(*arguments, backend=name)

    if attnsel.check(name, mask=form == "bias"):
        pytest.skip(f"{name} takes no such call")
    tensors, keep = random_qkv(queries=61, keys=361), torch.arange(361, device=DEVICE) < 300
    mask = {"none": None, "padding": keep[None], "bias": torch.randn(61, 361).to(tensors[0])}[form]
    gradient = torch.randn_like(tensors[0])
    actual, expected = (
        results(f, tensors, mask, {}, gradient) for f in (offloaded, math_attention)
    )
    assert max(map(error, actual, expected)) < (0.03 if name == "int8_train" else 0.012)


def like_krea(dtype):
    """Elements of up to 600, with which all of a row's logits share an offset of thousands."""
    query, key, value = random_qkv(1, 2, 200, 300, 128, torch.float32)
    query[..., :2], key[..., :2] = 300, 600 + key[..., :2] / 300
    return [x.to(dtype) for x in (query, key, value)], None


def one_hot(dtype):
    query, key, value = random_qkv(1, 2, 200, 300, 128, dtype)
    return [query, key * 3e5, value], None


def rows_of_the_least_float(dtype):
    mask = torch.zeros(1, 1, 200, 300, device=DEVICE, dtype=dtype)
    mask[..., 150:, :] = mask[..., 250:] = torch.finfo(dtype).min
    return random_qkv(1, 2, 200, 300, 128, dtype), mask


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
@pytest.mark.parametrize("inputs", [like_krea, one_hot, rows_of_the_least_float])
@pytest.mark.parametrize("backend", ["auto", "flash,sdpa", "int8_train,sdpa"])
def test_huge_logits_get_a_safer_plan_in_their_own_layer(backend, inputs, how, plain_int8):
    (tensors, mask), layer, other = inputs(torch.bfloat16), routed(backend), routed(backend)
    gradient = torch.randn_like(tensors[0])
    ordinary = [torch.randn_like(x) for x in tensors]
    results(other, ordinary, None, {}, gradient)
    torch._dynamo.reset()
    function = {
        "checkpointed": lambda *x: checkpoint(layer, *x, use_reentrant=False),
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True),
    }.get(how, layer)
    actual = results(function, tensors, mask, {}, gradient)
    expected = results(math_attention, [x.double() for x in tensors], mask, {}, gradient)
    checked = [0, 3] if inputs is one_hot else range(4)  # its other gradients are all rounding
    assert max(error(actual[part], expected[part]) for part in checked) < 0.02
    results(other, ordinary, None, {}, gradient)
    assert list(attnsel.report(layer).calls) == ["math"] != list(attnsel.report(other).calls)
    assert "so large that a fused backward would be wrong" in str(attnsel.report(layer))


def test_sampling_and_sharp_but_ordinary_logits_keep_their_kernel():
    layer, (query, key, value) = routed("flash"), random_qkv()
    with torch.no_grad():
        layer(*like_krea(torch.bfloat16)[0])
    results(layer, [query * 20, key + 3, value], None, {}, query)
    assert attnsel.report(layer).calls == {"flash": 2}
