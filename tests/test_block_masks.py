"""Masks that are made of blocks: finding them, and running them on every backend."""

import pytest
import torch
from custom_models import Layer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    LOSSY_ERROR,
    assert_matches_float64,
    error,
    every_backend,
    math_attention,
    math_lse,
    random_qkv,
)
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.adapters import registry
from attnsel.core.call import Call, Options, Result
from attnsel.masks import breaks, classify, convert, groups, unblock
from attnsel.masks.runs import Runs
from attnsel.planning.autotune import timing, verify
from attnsel.planning.candidates import candidates_of
from attnsel.planning.describe import Conditions, describe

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
    "padding that sees itself": (lambda b, q, k: ((q < 90) & (k < 90)) | (q == k), 7),
    "a window and a sink": (lambda b, q, k: (k <= q) & ((k > q - 20) | (k < 4)), 2),
    "samples that differ": (lambda b, q, k: (q < 30 + 7 * b) == (k < 50), 4),
}


def mask_of(kind):
    places = torch.arange(LENGTH, device=DEVICE)
    return KINDS[kind][0](places[:2].view(2, 1, 1, 1), places.view(1, 1, -1, 1), places)


def read(mask):
    return classify.classify(mask, *mask.shape[2:], lambda: torch.tensor(10.0, device=mask.device))


def rebuilt(found, like):
    """From its blocks, which must agree with its edges."""
    samples = torch.zeros(len(found.samples), 1, *like.shape[2:], dtype=torch.bool)
    for sample, own in zip(samples, found.blocks.samples, strict=True):
        for block in (each for each in own if each.keys):
            rows, keys = (torch.tensor([i for x in each for i in x]) for each in block[:2])
            sample[0, rows[:, None], keys] = True if block.band is None else block.mask("cpu")
    edges = found.edges_of(torch.arange(like.shape[2]))
    assert convert.from_edges(edges, like.shape[3]).equal(samples)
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
    assert (found.blocks.form.blocks, found.blocks.form.visible) == pytest.approx(
        (KINDS[kind][1], float(mask.float().mean()))
    )


@settings(max_examples=300)
@given(
    st.sampled_from(list(KINDS)), st.integers(40, LENGTH), st.integers(40, LENGTH),
    st.lists(st.integers(0, 10**6), max_size=3), st.sampled_from([300, 2**25]),
)  # fmt: skip
def test_any_changed_element_is_seen(kind, rows, keys, flips, at_once):
    mask = mask_of(kind)[..., :rows, :keys].clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(breaks, "_ELEMENTS_AT_ONCE", at_once)
        patch.setattr(classify, "_is_worth_finding", lambda _: True)
        for place in [None, *flips]:
            if place is not None:
                mask.view(-1)[place % mask.numel()].logical_not_()
            found = read(mask)
            if found in ("none", "causal"):
                assert mask.equal(torch.ones_like(mask).tril(keys * (found == "none")))
            else:
                assert rebuilt(found, mask).equal(mask)
    classify._recent.clear()


@settings(max_examples=300)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 10**6), *[st.integers(-9, 9)] * 2)
def test_any_mask_at_all_has_groups_and_any_window_clips_them(rows, keys, seed, lowest, width):
    mask = torch.rand(1, 1, rows, keys, generator=torch.Generator().manual_seed(seed)) < 0.8
    mask = mask[:, :, torch.arange(rows) // (1 + seed % 4)]
    (found,) = classify._groups_in(breaks.read(mask, None).breaks, mask.shape, rows, keys)
    assert rebuilt(Runs([found], keys, mask.device), mask).equal(mask)
    clipped = Runs([list(groups.clipped(found, lowest, lowest + abs(width)))], keys, mask.device)
    assert rebuilt(clipped, mask).equal(mask.triu(lowest).tril(lowest + abs(width)))


@pytest.mark.parametrize("form", ["bool", "float", "bias", "ones", "heads", "transposed", "random"])
def test_the_kernel_reads_what_torch_reads(form):
    kernel = pytest.importorskip("attnsel.masks.breaks_kernel")
    rows, keys = torch.arange(35, device=DEVICE)[:, None], torch.arange(528, device=DEVICE)
    mask = torch.stack(
        [(keys <= rows + 495) & (keys > rows // 16 * 255), (keys < 511) ^ (rows == 15)]
    )
    mask = mask[:, None].repeat(1, 2, 1, 1)
    mask[:, 1, 34, 527] ^= form == "heads"
    mask = {
        "float": torch.where(mask, 2.0, -9984.0).bfloat16(),
        "bias": mask * 0.5,
        "ones": mask.half(),
        "transposed": mask[..., 1:].mT,
        "random": torch.rand(1, 1, 35, 99, device=DEVICE) < 0.5,
    }.get(form, mask)
    reach = None if mask.dtype == torch.bool else torch.tensor(1e4, device=DEVICE)
    found = kernel.read_in_one_pass(mask, reach, 200)
    assert found == breaks.read_in_torch(mask, reach, 200)
    assert (found.breaks is None) == (form in ("heads", "random", "bias"))


@pytest.mark.parametrize(
    ("place", "dtype"),
    [
        *((x, torch.bool) for x in [(0, 30, 511), (0, 31, 509), (0, 32, 511), (0, 64, 519)]),
        *((x, torch.bfloat16) for x in [(0, 30, 5), (0, 31, 510), (1, 64, 7)]),
    ],
)
def test_the_kernel_sees_one_changed_element_at_any_corner_of_its_tiles(place, dtype):
    kernel = pytest.importorskip("attnsel.masks.breaks_kernel")
    head, row, key = place
    mask = (torch.arange(520, device=DEVICE) < 300).repeat(1, head + 1, 65, 1)
    mask[0, head, row, key] ^= True
    mask, reach = mask if dtype == torch.bool else convert.additive(mask, dtype), None
    if dtype != torch.bool:
        mask[0, 0, 40, 0], reach = 9984 * (row == 30), torch.tensor(9.0, device=DEVICE)
    found = kernel.read_in_one_pass(mask, reach, 200)
    assert found == breaks.read_in_torch(mask, reach, 200) and (found.breaks is None) == head


def test_mirrored_masks_are_told_apart_and_layers_share_one():
    first = mask_of("packed")[..., :70, :].clone()
    first[..., 30:, :] = first[..., 30:, :].roll(26, -1)
    second = first.flip(-1)
    assert [rebuilt(read(x), x).equal(x) for x in (first, second)] == [True, True]
    assert read(first) is read(first.clone())


def test_what_stays_dense(monkeypatch):
    other_head = torch.cat([mask_of("packed"), mask_of("packed").flip(-1)], 1)
    bias = mask_of("packed") * 0.5
    for mask in (torch.rand(1, 1, LENGTH, LENGTH, device=DEVICE) < 0.5, other_head, bias):
        assert read(mask) == "dense"
    monkeypatch.setattr(classify, "MOST_BLOCKS", 3)
    classify._recent.clear()
    assert read(mask_of("block-causal")) == "dense"
    classify._recent.clear()


@pytest.mark.parametrize(("blocks", "is_found"), [(70, True), (256, True), (1030, False)])
def test_many_blocks_are_found_up_to_the_stated_count(blocks, is_found):
    chunks = torch.arange(4 * blocks, device=DEVICE) // 4
    found = read((chunks <= chunks[:, None])[None, None])
    assert found.blocks.form.blocks == blocks if is_found else found == "dense"


def qkv(**options):
    return random_qkv(batch=2, queries=LENGTH, keys=LENGTH, **options)


@pytest.mark.parametrize("name", every_backend())
@pytest.mark.parametrize("kind", KINDS)
def test_every_backend_runs_them(name, kind, every_call_large, plain_int8):
    training = not attnsel.check(name, training=True)
    arguments = (name, qkv(kv_heads=1), mask_of(kind), {"enable_gqa": True})
    backend = registry.backend_named(name)
    if "window" in kind and attnsel.check(name, mask=True) and not backend.takes_edges:
        with pytest.raises(attnsel.UnsupportedError, match="has a sliding window"):
            assert_matches_float64(*arguments, training=training)
    else:
        assert_matches_float64(*arguments, training=training)


def candidates_for(name, call, options, training):
    call, options = classify.with_mask_read(call, options)
    spec = describe(call, options, Conditions(training=training))
    return call, options, candidates_of(registry.backend_named(name), spec)[0]


@pytest.mark.parametrize(
    "name", [x for x in ("flash", "sdpa", "cudnn", "int8_train") if x in every_backend()]
)
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("kind", ["packed", "causal after left padding", "samples that differ"])
def test_every_strategy_is_right(name, kind, is_causal, plain_int8):
    tensors, mask = qkv(kv_heads=1), mask_of(kind)
    options = Options(is_causal=is_causal, enable_gqa=True)
    call, options, candidates = candidates_for(name, Call(*tensors, mask), options, True)
    leaves = [x.detach().requires_grad_() for x in tensors]
    expected = math_attention(*leaves, mask.tril() if is_causal else mask, enable_gqa=True)
    expected = [expected, *torch.autograd.grad(expected, leaves, expected.detach())]
    strategies = {each.strategy for each in candidates}
    assert "blocks" in strategies and ("tiles" in strategies) == (name == "int8_train")
    assert "varlen" in strategies or (name, kind, DEVICE) != ("flash", "packed", "cuda")
    for each in candidates:
        actual = verify.results(verify.runner(each, call, options, True), call, True)
        assert max(map(error, actual, expected)) < LOSSY_ERROR.get(name, 0.012), each.strategy
        with timing.own_autograd():
            verify.prove(each, describe(call, options, Conditions(training=True)))


@pytest.mark.parametrize(
    "kind", ["packed causal", "causal after left padding", "shots with shared text"]
)
def test_the_varlen_strategy_hands_a_kernel_each_block_as_a_sequence(kind):
    def kernel(call):
        offsets = (call.structure.cu_seqlens_q, call.structure.cu_seqlens_k)
        lengths = [each.diff().tolist() for each in (*offsets, offsets[1])]
        outs = []
        for q, k, v in zip(*map(torch.Tensor.split, call.tensors, lengths, [2] * 3), strict=True):
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=DEVICE)
            outs.append(
                math_attention(q, k, v, seen.tril(k.shape[2] - q.shape[2]) if causal else seen)
            )
        return Result(torch.cat(outs, 2))

    tensors, mask = qkv(), mask_of(kind)
    mask = mask & (torch.arange(LENGTH, device=DEVICE) < 90)[:, None]
    call, options = classify.with_mask_read(Call(*tensors, mask), Options())
    spec = describe(call, options, Conditions())
    causal = spec.blocks.packing == "causal"
    out = unblock.in_one_varlen_call(causal, lambda _: kernel, spec)(call).out
    assert causal == ("causal" in kind) and error(out, math_attention(*tensors, mask)) < 1e-9


@pytest.mark.parametrize("kind", ["regions", "text around an image"])
def test_the_int8_kernels_get_the_layouts_that_they_were_recorded_for(kind, monkeypatch):
    if attnsel.check("int8_full"):
        pytest.skip("it needs Triton")
    monkeypatch.setattr("attnsel.core.spec.RUNS_IN_A_ROW", 0)  # so that they run by blocks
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
