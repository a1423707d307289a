"""The INT8 backward: its kernels, and `int8_train` and `fast_train` in a training step."""

import copy
import dataclasses

import pytest
import torch
from custom_models import Layer
from support import DEVICE, error, math_attention, random_qkv, results, scaled_query
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

import attnsel
from attnsel.adapters import int8_train, registry
from attnsel.core.call import Call, Options
from attnsel.kernels import verify
from attnsel.kernels.backward import portable as portable_backward
from attnsel.kernels.backward import reference as reference_backward
from attnsel.kernels.backward import variants as backward_variants
from attnsel.kernels.forward import variants
from attnsel.planning import autograd
from attnsel.planning.describe import Conditions, describe

HERE = variants.gpu_of(torch.device(DEVICE))
ON_GPU = DEVICE == "cuda"
IS_HOPPER = variants.variants(HERE, 64, "float16")[0].name == variants.HOPPER
# The GPU, the forward's format, and whether the order of the sums is fixed.
KINDS = {
    "geforce": (variants.GpuInfo("GeForce RTX 3090", (8, 6), 82), "int8", False),
    "deterministic": (HERE, "int8", True),
    "hopper": (HERE, "float16", False),
    "after fp8": (HERE, "e4m3", False),
}
BACKWARDS = ["geforce", "deterministic", *["hopper"] * IS_HOPPER]


def kernel_on(kind):
    def attend(query, key, value, mask=None, is_causal=False, **_):
        gpu, values, deterministic = KINDS[kind]
        variant = variants.variants(gpu, query.shape[3], values)[0]
        backward = backward_variants.variants_after(variant, deterministic)[0]
        call = Call(query, key, value, mask)
        spec = describe(call, Options(is_causal=is_causal), Conditions(training=True))
        return autograd.with_backward(int8_train.bind(backward, spec), call).out

    return attend


@pytest.fixture(params=["geforce", *["hopper"] * IS_HOPPER])
def kernel(request):
    """Each backward that runs here."""
    return kernel_on(request.param)


def gradients(tensors, gradient, mask=None, function=None, **options):
    options["enable_gqa"] = True
    return results(function, tensors, mask, options, gradient)[1:]


def worst_error(tensors, gradient=None, mask=None, function=None, **options):
    gradient = torch.randn_like(tensors[0]) if gradient is None else gradient
    actual = gradients(tensors, gradient, mask, function, **options)
    expected = gradients([x.double() for x in tensors], gradient, mask, math_attention, **options)
    size = gradient.double().abs().max()  # `error` is absolute for what is nearly zero
    return max(error(x.double() / size, y / size) for x, y in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("gpu", "queries", "keys", "dim"),
    [
        *((gpu, 70, 256, dim) for gpu in BACKWARDS for dim in (40, 128)),
        # Longer than one run of biased products.
        ("geforce", 1100, 64, 128),
        ("geforce", 20, 2200, 40),
    ],
)
def test_the_kernels_do_the_reference_arithmetic(gpu, queries, keys, dim):
    tensors = random_qkv(1, 1, queries, keys, dim, torch.float16)
    gradient, tile = torch.randn_like(tensors[0]), 64 if gpu != "hopper" and dim == 40 else 128
    output, *actual = results(kernel_on(gpu), tensors, None, {}, gradient)
    twin = reference_backward.hopper_gradients if gpu == "hopper" else reference_backward.gradients
    expected = twin(*tensors, output.detach(), gradient, dim**-0.5, tile)
    exact = gradients(tensors, gradient, None, math_attention)
    for got, wanted, unrounded in zip(actual, expected, exact, strict=True):
        assert error(got, wanted) < error(wanted, unrounded) / 3


def test_balanced_channels_get_their_own_gradients(kernel):
    tensors, gains = random_qkv(1, 2, 70, 130, kv_heads=1), 2.0 ** (torch.arange(64) % 9 - 4)
    gradient, gains = torch.randn_like(tensors[0]), gains.to(tensors[0])
    dq, dk, _ = gradients(
        [tensors[0] * gains, tensors[1] / gains, tensors[2]], gradient, None, kernel
    )
    expected = gradients(tensors, gradient, None, math_attention)
    assert max(error(dq * gains, expected[0]), error(dk / gains, expected[1])) < 0.03


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 77), (77, 2), (63, 129), (129, 64), pytest.param(300, 75600, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("gpu", BACKWARDS)
def test_lengths_with_grouped_heads(gpu, queries, keys, causal):
    batch, kv_heads = (2, 2) if ON_GPU or queries == 1 else (1, 1)  # the interpreter is slow
    tensors = random_qkv(batch, 2 * kv_heads, queries, keys, 64, kv_heads=kv_heads)
    assert worst_error(tensors, function=kernel_on(gpu), is_causal=causal) < 0.03


def assert_same(first, second):
    """But for the order in which dQ is summed."""
    assert error(first[0], second[0]) < 0.002 and all(map(torch.equal, first[1:], second[1:]))


@pytest.mark.parametrize("gpu", BACKWARDS)
def test_hidden_keys_get_zeros_and_change_nothing(gpu):
    query, key, value = random_qkv(3, 1, 70, 200, 64)
    shares = torch.tensor([0.9, 0.2, 0.0], device=DEVICE)[:, None, None, None]
    mask, gradient = torch.rand(3, 1, 1, 200, device=DEVICE) < shares, torch.randn_like(query)
    assert worst_error((query, key, value), gradient, mask, kernel_on(gpu)) < 0.03
    clean = gradients((query, key, value), gradient, mask, kernel_on(gpu))
    poisoned = [query, *(x.masked_fill(~mask.mT, torch.nan) for x in (key, value))]
    assert_same(gradients(poisoned, gradient, mask, kernel_on(gpu)), clean)
    assert not any(x.masked_fill(mask.mT, 0).any() for x in clean[1:])
    assert not clean[0][2].any()


def outliers(query, key, value, gradient):
    query[..., [3, 40]] *= 10
    key[..., [3, 17]] *= 10
    value[..., 7] *= 8


def sink(query, key, value, gradient):
    query *= 0.3
    key *= 0.3
    value += 1
    query[..., 0], key[..., 0], value[:, :, 0] = 12, 0, 0.05 * value[:, :, 0]
    key[:, :, 0, 0] = 6


HARD = {
    "key-mean": lambda q, k, v, g: k.add_(20),
    "value-mean": lambda q, k, v, g: v.add_(100),
    "outlier-channels": outliers,
    "sink": sink,
    "peaked": lambda q, k, v, g: q.mul_(5),
    "each-query-its-own-key": lambda q, k, v, g: q.copy_(k[:, :, : q.shape[2]]),
    "loud-row": lambda q, k, v, g: g[:, :, 7].mul_(1000),
    "tiny-gradient": lambda q, k, v, g: g.mul_(1e-9),
    "huge-gradient": lambda q, k, v, g: g.mul_(1e6),
    "zero-query": lambda q, k, v, g: q.zero_(),
    "zero-value": lambda q, k, v, g: v.zero_(),
    "half-zero-gradient": lambda q, k, v, g: g[:, :, :64].zero_(),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(case, kernel):
    is_peaked = case in ("sink", "each-query-its-own-key")
    queries = 64 if is_peaked and not ON_GPU else 128  # the interpreter is slow
    tensors = random_qkv(1, 1, queries, 4096 if ON_GPU or is_peaked else 256, 128)
    gradient = torch.randn_like(tensors[0])
    HARD[case](*tensors, gradient)
    # Delta comes from the rounded output, as in 16-bit kernels.
    is_like_theirs = case in ("value-mean", "each-query-its-own-key")
    theirs = worst_error(tensors, gradient, function=sdpa) if is_like_theirs else 0
    assert worst_error(tensors, gradient, function=kernel) < max(0.06, 2 * theirs)


def test_a_sink_whose_tail_the_forward_rounds_away_is_mended(request):
    tensors = random_qkv(1, 1, 64, 200, 128)
    sink(*tensors, None)
    torch.use_deterministic_algorithms(True, warn_only=True)  # the portable kernels, on any GPU
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert (
        worst_error(tensors, function=by_name)
        < 0.1
        < worst_error(tensors, function=kernel_on("geforce"))
    )


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("dim", [64, 128])
def test_the_hopper_backward_after_the_fp8_forward(dim):
    tensors = random_qkv(2, 4, 700, 900, dim, kv_heads=2)
    assert worst_error(tensors, function=kernel_on("after fp8"), is_causal=dim == 64) < 0.05


@pytest.mark.gpu
def test_an_even_tail_behind_one_loud_gradient_is_not_rounded_away():
    query, key, value = random_qkv(1, 1, 75600, 64, 128)
    gradient = torch.randn_like(query)
    query[:, :, 1:], gradient[:, :, 1:] = query[:, :, 1:2].clone(), gradient[:, :, 1:2].clone()
    gradient[:, :, 0] *= 1e6
    assert worst_error((query, key, value), gradient, function=kernel_on("geforce")) < 0.03


def test_a_float16_loss_scale_changes_nothing_until_it_overflows(kernel):
    tensors = random_qkv(1, 1, 64, 64, 64, torch.float16)
    tensors[0] *= 4
    gradient = torch.randn_like(tensors[0])
    plain, scaled = (gradients(tensors, gradient * factor, None, kernel) for factor in (1, 1024))
    assert max(error(x.float() / 1024, y) for x, y in zip(scaled, plain, strict=True)) < 0.003
    assert gradients(tensors, gradient.sign() * 60000, None, kernel)[2].isinf().any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "gradient"])
def test_what_is_not_finite_shows_in_all_gradients_of_its_head(which, bad, kernel):
    tensors = random_qkv(1, 2, 40, 70, 64)
    tensors.append(torch.randn_like(tensors[0]))
    tensors[which][0, 1, 9, 3] = bad
    for each in gradients(tensors[:3], tensors[3], None, kernel):
        assert each[0, 1].isnan().any() and each[0, 0].isfinite().all()


def test_any_layout_of_the_gradient_gives_the_same_bits(kernel):
    tensors = random_qkv(2, 2, 40, 70, 64)
    broadcast = torch.randn_like(tensors[0][:1, :, :, :1]).expand_as(tensors[0])
    first = gradients(tensors, broadcast, None, kernel)
    assert_same(first, gradients(tensors, broadcast.contiguous(), None, kernel))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.attn = nn.Linear(20, 120), Layer()

    def forward(self, x, mask):
        return self.attn(*self.qkv(x).unflatten(2, (3, 2, 20)).permute(2, 0, 3, 1, 4), mask)


@pytest.mark.parametrize(
    "how", ["eager", "reentrant", "non-reentrant", "compiled", "offloaded", "deterministic"]
)
def test_a_padded_training_step_under_autocast(how, request):
    def step(model, forward):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = forward(x.clone().requires_grad_(), mask)
        output.float().square().sum().backward()
        return model.qkv.weight.grad

    if how.endswith("reentrant"):  # the rest go through Triton's interpreter
        request.getfixturevalue("plain_int8")
    torch._dynamo.reset()
    plain, x = Block().to(DEVICE), torch.randn(2, 40, 20, device=DEVICE) * 2
    mask, model = torch.rand(2, 1, 1, 40, device=DEVICE) < 0.8, copy.deepcopy(plain)
    attnsel.set_backend(model, "int8_train", mask="padding", training=True)
    forward = {
        "reentrant": lambda *x: checkpoint(model, *x, use_reentrant=True),
        "non-reentrant": lambda *x: checkpoint(model, *x, use_reentrant=False),
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
    }.get(how, model)
    expected = step(plain, plain)
    torch.use_deterministic_algorithms(how == "deterministic", warn_only=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    if how == "offloaded":
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            actual = step(model, forward)
    else:
        actual = step(model, forward)
    assert 0 < error(actual, expected) < 0.03
    assert list(attnsel.report(model).calls) == ["int8_train"]


@pytest.mark.parametrize(
    ("sizes", "options", "subject"),
    [
        ({}, {"dropout_p": 0.1}, "dropout"),
        ({}, {"attn_mask": torch.randn(50, 77, device=DEVICE)}, "mask"),
        ({"dim": 160}, {}, "head_dim"),
        ({}, {"return_lse": True}, "lse"),
    ],
)
def test_what_it_cannot_do_is_refused(sizes, options, subject):
    tensors = [x.requires_grad_() for x in random_qkv(**sizes)]
    with pytest.raises(attnsel.UnsupportedError) as refusal:
        attnsel.attention(*tensors, **options, backend="int8_train")
    assert [each.subject for each in refusal.value.rejections] == [subject]


def test_second_derivatives_are_refused():
    query, key, value = (x.requires_grad_() for x in random_qkv(1, 1))
    output = attnsel.attention(query, key, value, backend="int8_train")
    with pytest.raises(attnsel.UnsupportedError, match="second derivatives"):
        (first,) = torch.autograd.grad(output.square().sum(), query, create_graph=True)
        first.sum().backward()


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(verify, "backward_variant", verify.backward_variant.__wrapped__)


def halve(monkeypatch, module, name):
    def halved(*arguments, **options):
        gradients = backward(*arguments, **options)
        for each in gradients:
            arguments[0].call(torch.Tensor.mul_, each, 0.5)
        return gradients

    backward = getattr(module, name)
    monkeypatch.setattr(module, name, halved)


def test_a_wrong_backward_is_never_used(monkeypatch, unverified):
    halve(monkeypatch, portable_backward, "backward")
    halve(monkeypatch, backward_variants, "_on_hopper")
    tensors = [x.requires_grad_() for x in random_qkv(dim=24)]
    with pytest.raises(attnsel.UnsupportedError, match=r"backward had a relative error of 0\.50"):
        attnsel.attention(*tensors, backend="int8_train")


def by_name(*tensors, **options):
    return attnsel.attention(*tensors, **options, backend="int8_train")


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
def test_the_portable_backward_stands_in_for_a_wrong_hopper_one(monkeypatch, unverified):
    halve(monkeypatch, backward_variants, "_on_hopper")
    assert worst_error(random_qkv(), function=by_name) < 0.03


@pytest.mark.gpu
def test_deterministic_algorithms_give_the_same_bits(request):
    tensors = random_qkv(1, 4, 4096, 8192, 128)
    gradient = torch.randn_like(tensors[0])
    gradients(tensors, gradient, None, by_name)
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    first, second = (gradients(tensors, gradient, None, by_name) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("name", "is_training", "expected"),
    [
        ("fast_train", True, "int8_train"),
        ("fast_train", False, "lossy"),
        ("fast", True, "sdpa"),
        ("fast", False, "lossy"),
        ("auto", True, "sdpa"),
    ],
)
def test_only_fast_train_chooses_it_and_only_in_training(name, is_training, expected, clock):
    attnsel.register_backend("lossy", scaled_query(1), exact=False)
    # The interpreter is too slow to be timed.
    lossy = registry.backend_named("lossy")
    registry._backends["int8_train"] = dataclasses.replace(
        int8_train.BACKEND,
        competes="everywhere",
        load=lossy.load,
        limits=lossy.limits,
        alternatives=(),
    )
    layer = Layer()
    attnsel.set_backend(layer, name)
    layer(*(x.requires_grad_(is_training) for x in random_qkv(1, 1, device="cpu")))
    assert attnsel.report(layer).calls == {expected: 1}


def test_compare_finds_the_layer_whose_gradients_it_harms():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mild, self.sharp = Layer(), Layer()

        def forward(self, query, key, value):
            return self.mild(query, key, value) + self.sharp(query * 20, key, value)

    model, tensors = Model(), [x.requires_grad_() for x in random_qkv(1, 1)]
    with attnsel.compare(model, "int8_train") as forward_only:
        model(*tensors)
    with attnsel.compare(model, "int8_train,int8,fp32", gradients=True) as comparison:
        checkpoint(model, *tensors, use_reentrant=False).sum().backward()
    mild, sharp = (comparison.layers[name].errors for name in ("mild", "sharp"))
    assert sharp["fp32"] < mild["int8_train"] < 0.03 < sharp["int8_train"]
    assert sharp["int8_train"] > 1.5 * forward_only.layers["sharp"].errors["int8_train"]
    assert "no backward" in comparison.skipped["int8"]
    assert comparison.rules(0.03)["sharp"] == "fp32"
    with (
        pytest.raises(attnsel.AttnselError, match="no_grad"),
        attnsel.compare(model, "fp32", gradients=True),
        torch.inference_mode(),
    ):
        model(*tensors)


@pytest.mark.gpu
def test_a_new_caption_length_compiles_nothing_and_never_waits(monkeypatch):
    import triton

    def step(keys):
        tensors = [x.requires_grad_() for x in random_qkv(2, 4, 300, keys, 128)]
        mask = torch.rand(2, 1, 1, keys, device="cuda") < 0.8
        attnsel.attention(*tensors, mask, backend="int8_train").sum().backward()

    step(300)
    compiled = []
    hook = "jit_post_compile_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **k: compiled.append(k["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(513)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
