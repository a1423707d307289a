"""Masks that are made of blocks: finding them, and running them on every backend."""

import pytest
import torch
from custom_models import Layer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    assert_matches_float64,
    error,
    every_backend,
    math_attention,
    math_lse,
    random_qkv,
)
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.masks import blocks, classify, summary

LENGTH = 96
# Whether query q of sample b sees key k, and the number of blocks.
KINDS = {
    "block-causal": (lambda b, q, k: k // 24 <= q // 24, 4),
    "near frames and the first": (lambda b, q, k: ((q // 16 - k // 16).abs() < 2) | (k < 16), 6),
    "packed": (lambda b, q, k: (q < 70) == (k < 70), 2),
    "packed causal": (lambda b, q, k: ((q < 70) == (k < 70)) & (k <= q), 2),
    "shots with shared text": (lambda b, q, k: (q // 30 == k // 30) | (k >= 90) | (q >= 90), 4),
    "text around an image": (lambda b, q, k: (k <= q) | ((q >= 20) & (k < 80)), 3),
    "regions": (lambda b, q, k: (k >= 16) | (k // 8 == q // 6 % 2), 2),
    "causal after left padding": (lambda b, q, k: (k <= q) & (k >= 1 + 9 * b), 4),
    "a cache of keys": (lambda b, q, k: k <= q // 2 // 48 + q + 5, 2),
    "samples that differ": (lambda b, q, k: (q < 30 + 7 * b) == (k < 50), 4),
}


def mask_of(kind):
    places = torch.arange(LENGTH, device=DEVICE)
    return KINDS[kind][0](places[:2].view(2, 1, 1, 1), places.view(1, 1, -1, 1), places)


def read(mask):
    return classify.classify(mask, *mask.shape[2:], lambda: torch.tensor(10.0, device=mask.device))


def rebuilt(found, like):
    samples = torch.zeros(len(found.samples), 1, *like.shape[2:], dtype=torch.bool)
    for sample, own in zip(samples, found.samples, strict=True):
        for block in (each for each in own if each.keys.count):
            seen = torch.ones(block.rows.count, block.keys.count, dtype=torch.bool)
            seen = seen.tril(block.keys.count - block.rows.count) if block.causal else seen
            sample[0, block.rows.indices()[:, None], block.keys.indices()] = seen
    return samples.to(like.device).expand_as(like)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["bool", "float", "every head", "transposed", "odd start"])
def test_each_kind_is_found(kind, form):
    given = mask = mask_of(kind)
    if form == "float":
        given = torch.where(mask, 0.0, -torch.inf).bfloat16()
    elif form == "every head":
        given = mask.repeat(2 // len(mask), 3, 1, 1)
    elif form == "transposed":
        given = mask.mT.contiguous().mT
    elif form == "odd start":
        given = torch.cat([mask.flatten()[:1], mask.flatten()])[1:].view_as(mask)
    found = read(given)
    assert rebuilt(found, mask).equal(mask)
    assert (found.form.blocks, found.form.visible) == pytest.approx(
        (KINDS[kind][1], float(mask.float().mean()))
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(KINDS)), st.integers(40, LENGTH), st.integers(40, LENGTH),
    st.lists(st.integers(0, 10**6), max_size=3), st.sampled_from([300, 2**25]),
)  # fmt: skip
def test_any_changed_element_is_seen(kind, rows, keys, flips, at_once):
    mask = mask_of(kind)[..., :rows, :keys].clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "_ELEMENTS_AT_ONCE", at_once)
        patch.setattr(summary, "_TERMS", 4)
        for place in [None, *flips]:
            if place is not None:
                mask.view(-1)[place % mask.numel()].logical_not_()
            facts = summary.Summary.unpacked(summary.summarised(mask, None), mask.shape)
            assert facts.counts.equal(mask.sum(3).int()) and facts.seen.equal(mask.any(2)[:, 0])
            if isinstance(found := read(mask), blocks.Blocks):
                assert rebuilt(found, mask).equal(mask)


def test_masks_with_the_same_summary_are_told_apart_and_layers_share_one():
    first = mask_of("packed")[..., :70, :].clone()
    first[..., 30:, :] = first[..., 30:, :].roll(26, -1)
    second = first.flip(-1)
    assert [rebuilt(read(x), x).equal(x) for x in (first, second)] == [True, True]
    assert read(first) is read(first.clone())


def test_what_stays_dense(monkeypatch):
    other_head = torch.cat([mask_of("packed"), mask_of("packed").flip(-1)], 1)
    bias = mask_of("packed") * 0.5
    for mask in (torch.rand(1, 1, LENGTH, LENGTH, device=DEVICE) < 0.5, other_head, bias):
        assert isinstance(read(mask), classify.Dense)
    monkeypatch.setattr(blocks, "MOST_BLOCKS", 3)
    classify._recent.clear()
    assert isinstance(read(mask_of("block-causal")), classify.Dense)
    classify._recent.clear()


def qkv(**options):
    return random_qkv(batch=2, queries=LENGTH, keys=LENGTH, **options)


@pytest.mark.parametrize("name", every_backend())
@pytest.mark.parametrize("kind", KINDS)
def test_every_backend_runs_them(name, kind, every_call_large, plain_int8):
    training = not attnsel.check(name, training=True)
    options = {"enable_gqa": True}
    assert_matches_float64(name, qkv(kv_heads=1), mask_of(kind), options, training=training)


@pytest.mark.parametrize("kind", ["regions", "text around an image"])
def test_the_int8_kernels_get_the_layouts_that_they_were_recorded_for(kind):
    if attnsel.check("int8_full"):
        pytest.skip("it needs Triton")
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(heads=2)]
    layer, mask = Layer(), mask_of(kind)
    attnsel.set_backend(layer, "int8_full")
    assert error(layer(*tensors, mask), math_attention(*tensors, mask)) < 0.03
    assert not attnsel.report(layer).redone


@pytest.mark.parametrize("kind", ["regions", "text around an image", "causal after left padding"])
def test_the_log_sum_exp(kind):
    tensors, mask = qkv(), mask_of(kind)
    lse = attnsel.attention(*tensors, mask, backend="flash", return_lse=True)[1]
    torch.testing.assert_close(lse.double(), math_lse(*tensors[:2], mask), atol=0.02, rtol=0)


@pytest.mark.parametrize("how", ["kept", "reentrant", "compiled"])
def test_in_a_checkpointed_or_compiled_layer(how):
    layer, mask = Layer(), mask_of("shots with shared text")
    tensors = [x.requires_grad_() for x in qkv()]
    attnsel.set_backend(layer, "flash", keep_outputs="device")
    if how == "compiled":
        out = torch.compile(layer, backend="aot_eager", fullgraph=True)(*tensors, mask)
    else:
        out = checkpoint(layer, *tensors, mask, use_reentrant=how == "reentrant")
    out.float().square().sum().backward()
    expected = torch.autograd.grad(math_attention(*tensors, mask).square().sum(), tensors)
    assert max(error(x.grad, y.double()) for x, y in zip(tensors, expected, strict=True)) < 0.02
    report = attnsel.report(layer)
    assert "Mask: 4 blocks, 41% visible" in str(report) and "by blocks" in str(report)
    assert bool(report.reused) == (how != "compiled")


@pytest.mark.parametrize(("masked_ms", "calls"), [(3, 1), (5, 4)])
def test_auto_takes_whichever_is_measured_to_be_faster(masked_ms, calls, clock, every_call_large):
    clock.add("mine", lambda mask: 1 if mask is None else masked_ms)
    layer, tensors = Layer(), qkv(device="cpu", dtype=torch.float32)
    attnsel.set_backend(layer, "auto")
    for _ in range(2):
        clock.calls.clear()
        out = layer(*tensors, mask_of("block-causal").cpu())
    assert len(clock.calls) == calls
    assert error(out, math_attention(*tensors, mask_of("block-causal").cpu())) < 1e-5


def test_each_block_is_held_to_the_budget():
    def wrong_in_the_short_block(query, *args, **kwargs):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(query * (3 if query.shape[2] < 30 else 1), *args, **kwargs)

    limits = attnsel.Limits(dense_mask=False)
    attnsel.register_backend("rough", wrong_in_the_short_block, exact=False, limits=limits)
    layer, tensors, mask = Layer(), qkv(heads=2), mask_of("packed")
    attnsel.set_backend(layer, "rough", max_error=0.05)
    assert error(layer(*tensors, mask), math_attention(*tensors, mask)) < 0.01
    assert list(attnsel.report(layer).redone.values()) == [4]


def test_promises_keep_their_meaning():
    layer = Layer()
    attnsel.set_backend(layer, "flash", mask="padding")
    with pytest.raises(attnsel.UnsupportedError, match="is more than key padding"):
        layer(*qkv(), mask_of("packed"))
