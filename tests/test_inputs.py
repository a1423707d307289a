"""Bad arguments, mixed dtypes, and calls that would need a whole score matrix."""

import functools

import pytest
import torch
from custom_models import Layer
from support import DEVICE, error, every_backend, math_attention, random_qkv
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import attnsel
from attnsel.adapters import probe
from attnsel.adapters.transforms import split


def ones(*shape, **options):
    return torch.ones(shape, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": ones(2, 4, 7, 16)}, r"same head dim.*key \[2, 4, 7, 16\]"),
        ({"value": ones(2, 4, 6, 8)}, "same length"),
        ({"key": ones(3, 4, 7, 8)}, r"batch or head sizes differ\. Got"),
        ({"key": ones(2, 2, 7, 8), "value": ones(2, 2, 7, 8)}, "pass enable_gqa=True"),
        ({"key": ones(2, 3, 7, 8), "enable_gqa": True}, "must divide"),
        ({"attn_mask": ones(2, 7).bool()}, r"to \[2, 4, 5, 7\].*mask\[:, None, None, :\]"),
        ({"attn_mask": ones(5, 7).long()}, r"mask\.bool\(\)"),
        ({"attn_mask": [True]}, "attn_mask is a list"),
        ({"attn_mask": ones(5, 7, device="meta")}, "attn_mask is on meta"),
        ({"value": ones(2, 4, 7, 8, device="meta")}, "value is on meta"),
        ({"query": ones(8)}, r"shape \[8\]"),
        ({"query": None}, "query is a NoneType"),
        ({"key": ones(2, 4, 7, 8).int()}, "key is torch.int32"),
        ({"dropout_p": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"query": ones(2, 4, 5, 8), "key": ones(2, 4, 7, 8), "value": ones(2, 4, 7, 8)}
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.attention(**arguments | changes)


def test_mixed_dtypes_outside_autocast_are_widened_or_refused():
    query, key, value = random_qkv(dtype=torch.float32)
    output = attnsel.attention(query, key, value.bfloat16(), backend="sdpa")
    assert output.dtype == torch.bfloat16
    assert error(output, math_attention(query, key, value)) < 0.004
    with pytest.raises(attnsel.UnsupportedError, match="query and key are float32 and autocast"):
        attnsel.attention(query, key, value.bfloat16(), backend="flash")
    with pytest.raises(attnsel.UnsupportedError, match="mix float16 and bfloat16"):
        attnsel.attention(query.half(), key.half(), value.bfloat16(), backend="flash")


def test_fp32_sees_the_tensors_from_before_autocast():
    query, key, value = random_qkv(dtype=torch.float32, device="cpu")
    key += 1e5  # beyond float16, and no change to softmax
    with torch.autocast("cpu", torch.float16):
        output = attnsel.attention(query, key, value, backend="fp32")
    assert output.dtype == torch.float16
    assert error(output, math_attention(query, key, value)) < 0.05


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.randn(50, 77)}])
def test_fp32_in_chunks_keeps_no_scores_for_backward(options, monkeypatch):
    monkeypatch.setattr(split, "SCORES_AT_ONCE", 4 * 77 * 8)
    tensors = [x.requires_grad_() for x in random_qkv(dim=8, dtype=torch.float32, device="cpu")]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        actual = attnsel.attention(*tensors, **options, backend="fp32")
    assert not any(x.shape[1:] == (2, 8, 77) for x in saved)
    expected = math_attention(*tensors, **options)
    pairs = [[x, *torch.autograd.grad(x.square().sum(), tensors)] for x in (actual, expected)]
    assert max(map(error, *pairs)) < 1e-5


def test_a_remembered_call_does_not_outlive_its_conditions():
    tensors = random_qkv(keys=50)
    attnsel.register_backend("lossy", lambda q, k, v, **_: v, exact=False)
    for _ in range(2):
        assert attnsel.attention(*tensors, backend=["lossy", "math"]) is tensors[2]
    tensors[0].requires_grad_()
    assert (
        error(attnsel.attention(*tensors, backend=["lossy", "math"]), math_attention(*tensors))
        < 0.01
    )


def test_nested_tensors_run_on_sdpa_only():
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    first = attnsel.attention(nested, nested, nested).unbind()[0]
    assert error(first, math_attention(*[rows[0].transpose(0, 1)] * 3)) < 1e-5
    with pytest.raises(attnsel.UnsupportedError, match="nested"):
        attnsel.attention(nested, nested, nested, backend="flash")


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"value_dim": 16}, {}),
        ({"dtype": torch.float64, "value_dim": 4}, {"is_causal": True}),
        ({"heads": 4, "kv_heads": 2}, {"enable_gqa": True, "attn_mask": torch.randn(50, 77)}),
        ({}, {"attn_mask": torch.randn(50, 77, requires_grad=True)}),
        ({}, {"dropout_p": 1e-12}),
    ],
)
def test_no_call_falls_to_a_whole_score_matrix(backend, sizes, options, monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if "softmax" in str(func):
                rows.append(result.shape[-2])
            return result

    monkeypatch.setattr(split, "SCORES_AT_ONCE", 8 * 77 * 5)
    tensors = [x.requires_grad_() for x in random_qkv(**{"dim": 8, "dtype": torch.float32} | sizes)]
    options = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in options.items()}
    rows = []
    with Watch():
        output = attnsel.attention(*tensors, **options, backend=backend)
        actual = [output, *torch.autograd.grad(output.square().sum(), tensors)]
    assert all(count <= 10 for count in rows)
    output = math_attention(*tensors, **options)
    expected = [output, *torch.autograd.grad(output.square().sum(), tensors)]
    assert max(map(error, actual, expected)) < 1e-4


def test_auto_leaves_a_request_for_the_math_kernel_alone():
    query, key, value = (x.requires_grad_() for x in random_qkv(dtype=torch.float32))

    def second_derivative(attention):
        output = attention(query, key, value).square().sum()
        (gradient,) = torch.autograd.grad(output, query, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), key)[0]

    attnsel.attention(query, key, value)
    with sdpa_kernel(SDPBackend.MATH):
        assert error(second_derivative(attnsel.attention), second_derivative(math_attention)) < 1e-4


def test_a_tensor_scale_is_read_on_every_call_and_a_learned_one_is_refused():
    tensors, scale = random_qkv(dtype=torch.float32), torch.tensor(1.0)
    attnsel.attention(*tensors, scale=scale)
    scale.fill_(0.1)
    assert (
        error(attnsel.attention(*tensors, scale=scale), math_attention(*tensors, scale=0.1)) < 1e-4
    )
    with pytest.raises(attnsel.AttnselError, match="Fold a learned scale"):
        attnsel.attention(*tensors, scale=scale.requires_grad_())


@pytest.mark.parametrize("way", ["attention", "layer", "compiled layer"])
@pytest.mark.parametrize("backend", ["math", "auto"])
@pytest.mark.parametrize(
    ("make", "diagonal"), [(bias.causal_lower_right, 27), (bias.causal_upper_left, 0)]
)
def test_torchs_own_causal_masks(make, diagonal, backend, way):
    torch._dynamo.reset()
    tensors, layer = random_qkv(dtype=torch.float32, device="cpu"), Layer()
    attnsel.set_backend(layer, backend)
    run = {
        "attention": functools.partial(attnsel.attention, backend=backend),
        "layer": layer,
        "compiled layer": torch.compile(layer, backend="aot_eager"),
    }[way]
    expected = math_attention(*tensors, torch.ones(50, 77).tril(diagonal).bool())
    assert error(run(*tensors, make(50, 77)), expected) < 1e-5


@pytest.mark.parametrize("backend", ["auto", *every_backend()])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads-first", "rows-first"])
@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize("padded", [False, True], ids=["unmasked", "padded"])
def test_the_result_lies_in_memory_as_torchs_does(padded, dims, order, backend, every_call_large):
    tensors = [x.permute(order).contiguous().permute(order) for x in random_qkv(dim=40)]
    mask = torch.arange(77, device=DEVICE) < torch.tensor([9, 30], device=DEVICE).view(2, 1, 1, 1)
    tensors = [x[:, 0] if dims == 3 else x for x in (*tensors, *[mask] * padded)]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors)
    assert attnsel.attention(*tensors, backend=backend).stride() == expected.stride()


@pytest.mark.parametrize("backend", ["auto", *every_backend(exact_only=True)])
@pytest.mark.parametrize("shape", [(2, 40, 16), (2, 2, 2, 40, 16)], ids=["3-D", "5-D"])
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_second_derivatives_work_wherever_they_do_in_torch(large, shape, backend, monkeypatch):
    def second_derivative(attention):
        output = attention(query, key, query).float().square().sum()
        (gradient,) = torch.autograd.grad(output, query, create_graph=True)
        return torch.autograd.grad(gradient.float().square().sum(), key)[0]

    monkeypatch.setattr(split, "SCORES_AT_ONCE", 1000 if large else split.SCORES_AT_ONCE)
    query, key = (torch.randn(shape, device=DEVICE).half().requires_grad_() for _ in range(2))
    actual = second_derivative(functools.partial(attnsel.attention, backend=backend))
    assert error(actual, second_derivative(math_attention)) < 0.01


def test_a_tensor_subclass_is_left_to_torch_and_the_report_says_so():
    class Tagged(torch.Tensor):
        pass

    layer, tensors = Layer(), random_qkv(dtype=torch.float32)
    attnsel.set_backend(layer)
    layer(*tensors)
    output = layer(*(x.as_subclass(Tagged) for x in tensors))
    assert type(output) is Tagged and error(output, math_attention(*tensors)) < 1e-4
    assert "left to torch, for a tensor subclass" in str(attnsel.report(layer))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_a_nested_tensor_after_a_dense_call():
    layer, rows = Layer(), [torch.randn(2, length, 8) for length in (3, 5)]
    attnsel.set_backend(layer)
    layer(*torch.randn(3, 1, 2, 8, 8))
    output = layer(*[torch.nested.nested_tensor(rows)] * 3)
    assert error(output.unbind()[1], math_attention(*[rows[1]] * 3)) < 1e-5


def test_the_report_shows_where_sdpa_fell_to_math(monkeypatch):
    monkeypatch.setattr(split, "SCORES_AT_ONCE", 1000)
    layer = Layer()
    attnsel.set_backend(layer, "sdpa")
    layer(*random_qkv(device="cpu"), dropout_p=0.1)
    assert "torch: math, in chunks" in str(attnsel.report(layer))


def test_a_device_that_is_neither_cpu_nor_cuda_gets_chunks_too():
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    query, sizes = torch.empty(1, 2, 8192, 64, device="meta"), []
    with Largest():
        assert attnsel.attention(query, query, query).shape == query.shape
    assert max(sizes) <= split.SCORES_AT_ONCE


def test_an_intel_gpu_is_not_taken_for_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    assert probe.hardware.__wrapped__().accelerator == "xpu"


@pytest.mark.parametrize(
    "failure", [RuntimeError("No execution plans"), AssertionError(), OSError("no ptxas")], ids=repr
)
def test_a_list_passes_over_a_kernel_that_cannot_launch_and_one_name_does_not(failure):
    def broken(*_, **__):
        attempts.append(1)
        raise failure

    attnsel.register_backend("broken", broken)
    layer, tensors, attempts = Layer(), random_qkv(), []
    mask = torch.arange(77, device=DEVICE)[None] < 40
    attnsel.set_backend(layer, "broken,flash")
    for _ in range(2):
        attempts.clear()
        assert error(layer(*tensors, mask), math_attention(*tensors, mask)) < 0.01
    report = attnsel.report(layer)
    assert (report.calls, attempts) == ({"flash": 2}, [])
    assert f"Skipped broken: it raised {type(failure).__name__}" in str(report)
    with pytest.raises(type(failure)):
        attnsel.attention(*tensors, backend="broken")
