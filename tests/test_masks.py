"""Classifying masks, running padding in each way, and when a mask is read."""

import custom_models as models
import numpy
import pytest
import torch
from custom_models import INPUT, Net
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_matches_float64, error, every_backend, math_attention, random_qkv
from torch._dynamo.testing import CompileCounterWithBackend

import attnsel
from attnsel.adapters import registry
from attnsel.core.call import Call, Options
from attnsel.masks import breaks, classify
from attnsel.planning.autotune import verify
from attnsel.planning.candidates import candidates_of
from attnsel.planning.describe import Conditions, describe

INF, LOWEST = float("inf"), torch.finfo().min
T, F = True, False
EXACT = every_backend(exact_only=True)


def read(mask):
    """The mask's kind, and how many keys its first sample keeps."""
    found = classify.classify(mask, *mask.shape[2:], lambda: torch.tensor(10.0, device=mask.device))
    return (
        (found, None) if isinstance(found, str) else (found.padding.kind, found.padding.counts[0])
    )


@pytest.mark.parametrize(
    ("rows", "kind", "kept_keys"),
    [
        ([[T, T], [T, T]], "none", None),
        ([[T, F], [T, F]], "padding", 1),
        ([[T, F, T], [F, F, F], [T, F, T]], "padding", 2),
        ([[T, F], [T, T]], "causal", None),
        ([[T, F, F], [T, T, F]], "causal", None),
        ([[0.0, -INF], [0.0, 0.0], [0.0, 0.0]], "causal", None),
        ([[0.0, LOWEST], [0.0, 0.0]], "causal", None),
        ([[F, T], [T, T]], "dense", None),
        ([[T, T, F], [T, T, T]], "dense", None),
        ([[T, F], [F, T]], "dense", None),
        ([[T, T, F], [T, T, F], [T, F, F]], "padding", 2),
        ([[T, T, F], [T, T, F], [F, T, F]], "dense", None),
        ([[-1e4, 0.0], [-1e4, -1e4]], "dense", None),
        ([[0.0, LOWEST], [LOWEST, LOWEST]], "dense", None),
        ([[0.0, -INF], [-INF, -INF]], "padding", 1),
        ([[-0.0, -9984.0]], "padding", 1),
        ([[LOWEST, 0.0, 0.0]], "padding", 2),
        ([[-1e4, -1e4]], "none", None),
        ([[1.0, 1.0]], "none", None),
        ([[0.0, -100.0]], "dense", None),
        ([[0.0, INF]], "dense", None),
        ([[0.0, float("nan")]], "dense", None),
    ],
)
@pytest.mark.parametrize("at_once", [2, 100], ids=["row-by-row", "whole"])
def test_classifying(rows, kind, kept_keys, at_once, monkeypatch):
    monkeypatch.setattr(breaks, "_ELEMENTS_AT_ONCE", at_once)
    assert read(torch.tensor(rows, device=DEVICE)[None, None]) == (kind, kept_keys)


def test_padding_that_differs_between_heads_is_dense():
    assert read(torch.eye(2, dtype=torch.bool).view(1, 2, 1, 2))[0] == "dense"


def test_a_float_mask_of_zeros_and_ones_keeps_its_meaning_and_warns():
    tensors = random_qkv(device="cpu")
    mask = (torch.arange(77) < 40).bfloat16()
    with pytest.warns(UserWarning, match="hides nothing"):
        output = attnsel.attention(*tensors, mask, backend=["flash", "sdpa"])
    assert error(output, math_attention(*tensors, mask)) < 0.01


@st.composite
def masked_calls(draw):
    batch, queries, keys = (draw(st.integers(1, most)) for most in (3, 20, 40))
    kv_heads, groups = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    keys, heads = keys + 3, kv_heads * groups
    torch.manual_seed(draw(st.integers(0, 10**6)))
    tensors = random_qkv(
        batch, heads, queries, keys, draw(st.sampled_from([20, 64])), kv_heads=kv_heads
    )
    samples = draw(st.sampled_from([1, batch]))
    mask = torch.rand(samples, 1, 1, keys) < draw(st.sampled_from([0.5, 1.0]))
    mask[..., :3] = True
    if draw(st.booleans()):
        mask = mask.sort(descending=draw(st.booleans()))[0]
    form = draw(st.sampled_from(["keys", "both", "refiner", "causal", "one-flaw", "dense"]))
    if form == "both":
        mask = mask & (torch.rand(samples, 1, queries, 1) < 0.7)
    elif form == "refiner":
        mask = mask & (torch.rand(samples, 1, queries, 1) < 0.7)
        mask[..., 0] = True
    elif form == "causal":
        mask = torch.ones(1, 1, queries, keys).tril().bool()
    elif form == "dense":
        mask = torch.rand(samples, heads, queries, keys) < 0.8
    if form == "one-flaw" or draw(st.booleans()):
        mask = mask.expand(-1, heads, queries, keys)
    if form == "one-flaw":
        mask = mask.clone()
        mask.view(-1)[draw(st.integers(0, mask.numel() - 1))].logical_not_()
    if draw(st.booleans()):
        hidden = -INF if form == "both" else draw(st.sampled_from([-INF, -1e4, -3e38]))
        mask = torch.zeros(mask.shape, dtype=torch.bfloat16).masked_fill(~mask, hidden)
    for _ in range(draw(st.integers(0, 2))):
        mask = mask[0] if len(mask) == 1 else mask
    return tensors, mask.to(DEVICE), form in ("one-flaw", "dense")


@pytest.mark.parametrize("name", [*EXACT, "auto"])
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_random_masks_give_float64s_results_or_a_rejection(name, large, request):
    on_gpu = 4 if name == "flex" else 12  # flex compiles anew for each

    @settings(max_examples=on_gpu if DEVICE == "cuda" else 80)
    @given(masked_calls())
    def check(call):
        tensors, mask, may_be_dense = call
        try:
            assert_matches_float64(name, tensors, mask, {"enable_gqa": True}, training=True)
        except attnsel.UnsupportedError:
            assert may_be_dense and attnsel.check(name, mask=True)

    if large:
        request.getfixturevalue("every_call_large")
    check()


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize(
    "hidden",
    [[(40, 77)], [(9, 30)], [(0, 5), (60, 77), (0, 0)], [(9, 30), (0, 77), (70, 72)]],
    ids=["trimmed", "gathered", "ragged", "ragged-holes"],
)
def test_every_way_of_running_padding_is_exact(name, hidden):
    tensors = random_qkv(3, 4, kv_heads=2)
    mask = torch.ones(len(hidden), 1, 1, 77, dtype=torch.bool, device=DEVICE)
    for row, span in zip(mask, hidden, strict=True):
        row[..., slice(*span)] = False
    call, options = classify.with_mask_read(Call(*tensors, mask), Options(enable_gqa=True))
    spec = describe(call, options, Conditions(training=True))
    candidates, _ = candidates_of(registry.backend_named(name), spec)
    leaves = [x.detach().requires_grad_() for x in tensors]
    expected = math_attention(*leaves, mask, enable_gqa=True)
    expected = [expected, *torch.autograd.grad(expected, leaves, expected.detach())]
    assert "unpad" in [each.strategy for each in candidates]
    for candidate in candidates:
        actual = verify.results(verify.runner(candidate, call, options, True), call, True)
        assert max(map(error, actual, expected)) < 0.012, candidate.strategy


@pytest.fixture
def reads(monkeypatch):
    found, read = [], classify.classify
    monkeypatch.setattr(classify, "classify", lambda *x: found.append(x) or read(*x))
    return found


def padded_net(mask, backend="flash", depth=4):
    model = Net(models.Masked, depth, mask=mask).bfloat16()
    attnsel.set_backend(model, backend)
    return model


def six_keys():
    mask = torch.ones(2, 1, 1, 6, dtype=torch.bool)
    mask[1, ..., 2:4] = False
    return mask


@pytest.mark.parametrize(
    ("backend", "promise", "length", "is_read"),
    [
        ("flash", None, 50, True),
        ("flash,sdpa", None, 50, True),
        ("sdpa", False, 50, True),
        ("sdpa", "padding", 50, False),
        ("sdpa", None, 50, False),
        ("auto", None, 50, False),
        ("auto", None, 600, True),
        ("x2", None, 600, False),
    ],
)
def test_a_mask_is_read_for_the_backend_a_promise_or_a_large_call(
    backend, promise, length, is_read, reads, marked_backends
):
    layer = models.Layer()
    attnsel.set_backend(layer, backend, mask=promise)
    layer(*random_qkv(queries=length, keys=length, device="cpu"), torch.ones(1, length).bool())
    assert bool(reads) == is_read


def through_a_view(mask):
    mask.view(-1)[:30].fill_(False)


def through_data(mask):
    mask.data[..., :30] = False


def through_numpy(mask):
    numpy.asarray(mask)[..., :30] = False


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [through_a_view, through_data, through_numpy])
def test_a_mask_changed_in_place_is_read_again(mode, change):
    with mode():
        tensors, mask = random_qkv(device="cpu"), torch.ones(1, 1, 1, 77, dtype=torch.bool)
        attnsel.attention(*tensors, mask, backend="flash")
        change(mask)
        output = attnsel.attention(*tensors, mask, backend="flash")
        assert error(output, math_attention(*tensors, mask)) < 0.01


def test_a_change_that_torch_does_not_count_is_seen_by_the_next_layer():
    def run(backend):
        mask = six_keys()
        model = padded_net(mask, backend, depth=2)
        x = model.blocks[0](INPUT.bfloat16())
        mask.data[0, ..., 1:] = False
        return model.blocks[1](x)

    assert error(run("flash"), run("math")) < 0.01


def test_a_new_mask_in_the_memory_of_an_old_one_is_read():
    tensors = random_qkv()
    for kept in range(10, 30):
        mask = torch.arange(77, device=DEVICE) < kept
        output = attnsel.attention(*tensors, mask, backend="flash")
        assert error(output, math_attention(*tensors, mask)) < 0.01
        del mask


def test_padding_read_while_sampling_serves_training():
    tensors, mask = random_qkv(keys=50), torch.rand(2, 1, 1, 50, device=DEVICE) < 0.7
    mask = mask & mask.mT
    with torch.inference_mode():
        attnsel.attention(*tensors, mask, backend="flash")
    assert_matches_float64("flash", tensors, mask, {}, training=True)


def test_a_padded_query_that_keeps_the_first_key_has_its_dropout():
    query, key, value = random_qkv(1, 2, 4000, 9, dtype=torch.float32, device="cpu")
    mask = torch.zeros(4000, 9, dtype=torch.bool)
    mask[:, 0], mask[0, :5] = True, True
    attnsel.register_backend(
        "plain",
        torch.nn.functional.scaled_dot_product_attention,
        limits=attnsel.Limits(dense_mask=False),
    )
    ratios = (
        attnsel.attention(query, key, value, mask, 0.25, backend="plain")[:, :, 1:]
        / value[:, :, :1]
    )
    assert (ratios == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert (ratios[ratios != 0] - 4 / 3).abs().max() < 1e-4


@torch.no_grad()
def test_compiled_code_may_reuse_one_buffer_for_two_masks():
    def twice(x, lengths):
        for length in lengths:
            keep = (torch.arange(x.shape[2]) < length + 0 * x[0, 0, 0, 0])[None, None, None]
            x = attnsel.attention(x, x, x, keep, backend="flash")
        return x

    x, lengths = random_qkv(device="cpu")[1], torch.tensor([70, 5, 30])
    assert error(torch.compile(twice, fullgraph=True)(x, lengths), twice(x, lengths)) < 0.005


@pytest.mark.parametrize("backend", ["auto", "flash"])
def test_a_new_caption_length_compiles_nothing(backend, every_call_large):
    torch._dynamo.reset()
    mask, counter = six_keys(), CompileCounterWithBackend("aot_eager")
    model, plain = padded_net(mask, backend, 2), Net(models.Masked).bfloat16()
    model.compile(backend=counter, fullgraph=True)
    for length in (6, 2, 3, 5):
        mask = (torch.arange(6) < torch.tensor([[length], [4]]))[:, None, None]
        for block in (*model.blocks, *plain.blocks):
            block.attn.mask = mask
        pairs = [
            models.gradients(m, m.zero_grad() or m(INPUT.bfloat16()).float().sin().sum())
            for m in (model, plain)
        ]
        models.assert_close(*pairs, 0.1)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore")
def test_a_trace_under_auto_keeps_its_mask_as_an_input(every_call_large):
    tensors = random_qkv(device="cpu")
    masks = [(torch.arange(77) < kept)[None] for kept in (77, 20)]
    traced = torch.jit.trace(
        lambda *x: attnsel.attention(*x), (*tensors, masks[0]), check_trace=False
    )
    assert error(traced(*tensors, masks[1]), math_attention(*tensors, masks[1])) < 0.01


@pytest.mark.parametrize("backend", ["auto", "flash"])
def test_padding_under_torch_func(backend, every_call_large):
    query, key, value = random_qkv(device="cpu")
    mask = torch.rand(2, 1, 1, 77) < 0.7

    def gradient(attention, **options):
        return torch.func.grad(lambda k: attention(query, k, value, mask, **options).sum())(key)

    for _ in range(2):
        assert error(gradient(attnsel.attention, backend=backend), gradient(math_attention)) < 0.02
    assert_matches_float64(backend, [query, key, value], mask, {}, training=False)


@pytest.mark.parametrize("gain", [1, 80])
def test_minus_10000_means_the_same_whether_or_not_it_is_read(gain, every_call_large, recwarn):
    query, key, value = random_qkv(dtype=torch.float32)
    tensors, mask = (query * gain, key * gain, value), -1e4 * (torch.arange(77) >= 40).to(query)
    assert error(attnsel.attention(*tensors, mask), math_attention(*tensors, mask)) < 0.01
    assert any("outweigh this float mask" in str(each.message) for each in recwarn) == (gain > 1)
