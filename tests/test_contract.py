"""Every available backend against SDPA's math kernel in float64: outputs and gradients."""

from typing import NamedTuple

import pytest
import torch
from support import (
    DEVICE,
    LOSSY_ERROR,
    assert_matches_float64,
    error,
    every_backend,
    math_attention,
    math_lse,
    random_qkv,
    results,
)

import attnsel
from attnsel.adapters.registry import backend_named

AVAILABLE = {backend.name: backend for backend in attnsel.backends() if backend.available}
EVERY, EVERY_EXACT = every_backend(), every_backend(exact_only=True)
INF = float("inf")


class Case(NamedTuple):
    sizes: dict
    options: dict = {}  # noqa: RUF012
    mask: object = None
    declared: object = None
    """What `check` is told about the mask."""
    reshape: object = None


def padding(*hidden):
    keep = torch.ones(len(hidden), 1, 1, 77, dtype=torch.bool)
    for row, keys in zip(keep, hidden, strict=True):
        row[..., keys] = False
    return keep


def additive(keep, hidden, dtype=torch.bfloat16):
    return torch.zeros(keep.shape).masked_fill(~keep, hidden).to(dtype)


def dense_with_empty_row():
    mask = torch.rand(2, 1, 50, 77) < 0.7
    mask[0, :, 3] = False
    return mask


def misaligned(x):
    return torch.nn.functional.pad(x, (1, 2))[..., 1:-2]


END, MIDDLE, NOTHING, ALL = slice(40, None), slice(7, 30), slice(0), slice(None)
ROWS = torch.arange(50)[:, None] % 3 > 0
CAUSAL = {"is_causal": True}
CASES = {
    "plain": Case({}),
    "float16": Case({"dtype": torch.float16}),
    "float32": Case({"dtype": torch.float32}),
    "float64": Case({"dtype": torch.float64}),
    "several-tiles": Case({"batch": 1, "queries": 200, "keys": 257}),
    "dim-20": Case({"dim": 20}),
    "dim-40": Case({"dim": 40}),
    "wide-128": Case({"dim": 128}),
    "wide-160": Case({"dim": 160}),
    "wide-256": Case({"dim": 256, "heads": 1}),
    "wide-512": Case({"dim": 512, "heads": 1}),
    "narrow-value": Case({"value_dim": 32}),
    "narrow-query": Case({"dim": 32, "value_dim": 64}),
    "grouped": Case({"heads": 4, "kv_heads": 2}, {"enable_gqa": True}),
    "one-kv-head": Case({"kv_heads": 1}),
    "scale": Case({}, {"scale": 0.03}),
    "negative-scale": Case({}, {"scale": -0.1}),
    "zero-scale": Case({}, {"scale": 0.0}),
    "one-key": Case({"keys": 1}),
    "one-query": Case({"queries": 1}),
    "no-keys": Case({"keys": 0}),
    "no-queries": Case({"queries": 0}),
    "causal": Case({"queries": 150, "keys": 150}, CAUSAL),
    "causal-more-keys": Case({}, CAUSAL),
    "causal-more-queries": Case({"queries": 150}, CAUSAL),
    "causal-one-query": Case({"queries": 1}, CAUSAL),
    "causal-and-padding": Case({}, CAUSAL, lambda: padding(END, MIDDLE), "padding"),
    "causal-and-full-mask": Case({}, CAUSAL, lambda: padding(NOTHING)),
    "mask-keeps-all": Case({}, {}, lambda: torch.ones(50, 77, dtype=torch.bool)),
    "padding": Case({}, {}, lambda: padding(END, MIDDLE), "padding"),
    "padding-shared": Case({}, {}, lambda: padding(MIDDLE), "padding"),
    "padding-to-one-key": Case({}, {}, lambda: padding(slice(1, None)), "padding"),
    "padding-hides-all": Case({}, {}, lambda: padding(ALL, END), "padding"),
    "padding-10000": Case(
        {}, {}, lambda: additive(padding(END, ALL), -1e4).repeat(1, 2, 1, 1), "padding"
    ),
    "padding-inf": Case({}, {}, lambda: additive(padding(ALL, MIDDLE), -INF), "padding"),
    "padding-grouped": Case(
        {"heads": 4, "kv_heads": 2}, {"enable_gqa": True}, lambda: padding(END), "padding"
    ),
    "padding-of-both": Case({}, {}, lambda: padding(END, MIDDLE) & ROWS, "padding"),
    "padding-of-queries": Case({}, {}, lambda: ROWS, "padding"),
    "padding-of-a-refiner": Case(
        {}, {}, lambda: padding(END, MIDDLE) & ROWS | (torch.arange(77) == 0), "padding"
    ),
    "causal-mask": Case({}, {}, lambda: torch.ones(50, 77).tril().bool()),
    "dense": Case({}, {}, dense_with_empty_row, True),
    "dense-inf": Case({}, {}, lambda: additive(dense_with_empty_row(), -INF), True),
    "dense-rows-only": Case({}, {}, lambda: ROWS & torch.eye(2).bool().view(2, 2, 1, 1), True),
    "bias": Case({}, {"scale": 0.2}, lambda: torch.randn(1, 2, 50, 77).bfloat16(), True),
    "bias-float32": Case({}, {}, lambda: torch.randn(50, 77), True),
    "alibi-float32": Case({}, {}, lambda: 1000 + 0.5 * torch.arange(77.0)[None], True),
    "no-keys-and-a-mask": Case({"keys": 0}, {}, lambda: ROWS),
    "half-a-tile": Case({"queries": 70, "keys": 192}),
    "causal-half-a-tile": Case({"queries": 200, "keys": 64}, CAUSAL),
    "two-dims": Case({}, reshape=lambda x: x[0, 0]),
    "three-dims": Case({}, {}, lambda: padding(END, MIDDLE)[:, 0], "padding", lambda x: x[:, 0]),
    "five-dims": Case({"batch": 4}, reshape=lambda x: x.unflatten(0, (2, 2))),
    "shared-keys": Case({}, reshape=lambda x: x if x.shape[2] == 50 else x[:1]),
    "misaligned": Case({}, reshape=misaligned),
    "channels-first": Case({}, reshape=lambda x: x.mT.contiguous().mT),
}


def refused_for(name, case, training):
    """From each kernel's own documentation, so that a backend cannot pass by refusing."""
    sizes, takes_all = CASES[case].sizes, name in ("sdpa", "math", "fp32")
    is_lossy, dtype = name in LOSSY_ERROR, sizes.get("dtype", torch.bfloat16)
    takes_float32 = name in ("efficient", "xformers", "flex", "kitchen")
    takes_masks = takes_all or takes_float32 or name == "cudnn"
    widest = 512 if takes_all or name in ("efficient", "xformers") else 256
    if name.startswith(("sage", "cudnn", "int8_train", "flash4")):
        # All but int8_train take 256 in some versions, on some GPUs.
        subjects = [x.subject for x in attnsel.check(name, head_dim=256, training=training)]
        widest = 128 if "head_dim" in subjects else 256
    dtypes = {2, 4, 8} if takes_all else {2, 4} if takes_float32 else {2}
    refusals = {
        "training": training and is_lossy and name != "int8_train",
        "mask": CASES[case].declared is True and not takes_masks,
        "head_dim": sizes.get("dim", 64) > widest,
        "dtype": dtype.itemsize not in dtypes,
    }
    return {subject for subject, is_refused in refusals.items() if is_refused}


@pytest.mark.parametrize("training", [False, True], ids=["sampling", "training"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", EVERY)
def test_backend_is_right_or_refuses_as_check_predicts(name, case, training, request):
    if (list(CASES).index(case) + len(name)) % 32:  # the rest go through Triton's interpreter
        request.getfixturevalue("plain_int8")
    limit = refused_for(name, case, training)
    case = CASES[case]
    tensors = [(case.reshape or torch.as_tensor)(x) for x in random_qkv(**case.sizes)]
    mask = case.mask and case.mask().to(DEVICE)
    head_dim = max(x.shape[-1] for x in tensors)
    predicted = attnsel.check(
        name, dtype=tensors[0].dtype, mask=case.declared, training=training, head_dim=head_dim
    )
    assert {each.subject for each in predicted} == limit
    is_key_bias = case is CASES["alibi-float32"] and name.startswith("int8")
    if is_key_bias:  # which `check` cannot be told
        predicted = [each for each in predicted if each.subject != "mask"]
    if not predicted:
        assert_matches_float64(name, tensors, mask, case.options, training)
        return
    with pytest.raises(attnsel.UnsupportedError) as refusal:
        leaves = [x.requires_grad_(training) for x in tensors]
        attnsel.attention(*leaves, mask, **case.options, backend=name)
    assert refusal.value.rejections == predicted


@pytest.mark.parametrize("training", [False, True], ids=["sampling", "training"])
@pytest.mark.parametrize("case", CASES)
def test_auto_is_right(case, training, every_call_large):
    case = CASES[case]
    tensors = [(case.reshape or torch.as_tensor)(x) for x in random_qkv(**case.sizes)]
    mask = case.mask and case.mask().to(DEVICE)
    assert_matches_float64("auto", tensors, mask, case.options, training)


@pytest.mark.parametrize(
    "case",
    [
        *("plain", "dim-20", "grouped", "negative-scale", "no-keys", "causal-more-queries"),
        *("causal-and-padding", "padding", "padding-hides-all", "padding-of-a-refiner"),
        *("dense", "alibi-float32", "three-dims", "half-a-tile", "several-tiles"),
    ],
)
@pytest.mark.parametrize("name", [b for b in EVERY if backend_named(b.values[0]).returns_lse])
def test_the_log_sum_exp_survives_every_transform(name, case, every_call_large, request):
    if name != "int8" and case != "plain":  # their kernels share its code for this
        request.getfixturevalue("plain_int8")
    case, training = CASES[case], name not in LOSSY_ERROR
    query, key, value = random_qkv(**case.sizes)
    tensors = [(case.reshape or torch.as_tensor)(x) for x in (query, key + 0.5, value)]
    mask = case.mask and case.mask().to(DEVICE)
    if attnsel.check(name, mask=case.declared):
        pytest.skip(f"{name} takes no such mask")

    def lse_of(query, key, mask, **options):
        return attnsel.attention(
            query, key, tensors[2], mask, **options, backend=name, return_lse=True
        )[1]

    gradient = torch.randn(tensors[0].shape[:-1], device=DEVICE) if training else None
    actual = results(lse_of, tensors[:2], mask, case.options, gradient)
    expected = results(math_lse, [x.double() for x in tensors[:2]], mask, case.options, gradient)
    assert actual[0].dtype == torch.float32
    limit = 0.02 if training else 0.12
    torch.testing.assert_close(actual[0].double(), expected[0], atol=limit, rtol=0)
    assert all(error(*pair) < 0.012 for pair in zip(actual[1:], expected[1:], strict=True))


def test_the_backends_that_need_no_package_are_under_test():
    expected = {"sdpa", "math", "fp32", "flash"} | ({"efficient"} if DEVICE == "cuda" else set())
    assert expected <= set(AVAILABLE)


@pytest.mark.parametrize("name", [*EVERY_EXACT, "auto"])
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "padded"])
def test_one_shape_with_gradients_in_many_layouts_and_plain_sdpa_beside_it(name, masked):
    tensors, mask = random_qkv(heads=3), padding(END, MIDDLE).to(DEVICE) if masked else None
    dense = torch.randn_like(tensors[0])
    wider = torch.cat([dense.transpose(1, 2)] * 2, 2).transpose(1, 2)
    layouts = [
        dense,
        dense.contiguous(),
        wider[:, :3],
        misaligned(dense),
        dense[:1].expand_as(dense),
    ]
    plain = (torch.nn.functional.scaled_dot_product_attention, {}, dense.contiguous())
    ours = [(attnsel.attention, {"backend": name}, gradient) for gradient in layouts]
    for function, options, gradient in [plain, *ours, plain]:
        actual = results(function, tensors, mask, options, gradient)
        expected = results(math_attention, tensors, mask, {}, gradient)
        assert max(map(error, actual, expected)) < 0.012


@pytest.mark.parametrize("name", EVERY_EXACT)
def test_a_learned_bias_gets_its_gradient_or_is_refused(name):
    tensors = random_qkv()
    bias = torch.randn(1, 2, 50, 77, device=DEVICE).bfloat16().requires_grad_()
    if name in ("cudnn", "flex") or attnsel.check(name, mask=True):
        with pytest.raises(attnsel.UnsupportedError, match="mask"):
            attnsel.attention(*tensors, bias, backend=name)
        return
    (actual,) = torch.autograd.grad(attnsel.attention(*tensors, bias, backend=name).sum(), bias)
    (expected,) = torch.autograd.grad(math_attention(*tensors, bias).sum(), bias)
    assert error(actual, expected) < 0.015


@pytest.mark.parametrize("name", EVERY)
def test_dropout_is_applied_or_refused(name, plain_int8):
    query, key, _ = random_qkv(queries=128, keys=64)
    identity = torch.eye(64, device=DEVICE, dtype=query.dtype).expand_as(key)
    try:
        weights = attnsel.attention(query, key, identity, dropout_p=0.25, backend=name)
    except attnsel.UnsupportedError as refusal:
        assert [each.subject for each in refusal.rejections] == ["dropout"]
    else:
        assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert weights.float().sum(-1).mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", EVERY)
def test_autocast_casts_mixed_inputs_as_it_does_for_sdpa(name, plain_int8):
    query, key, value = random_qkv(dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        output = attnsel.attention(query, key, value.bfloat16(), backend=name)
    assert output.dtype == torch.bfloat16
    assert error(output, math_attention(query, key, value)) < LOSSY_ERROR.get(name, 0.01)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("zero", [0, 1, 2], ids=["query", "key", "value"])
def test_all_zero_inputs(name, zero, plain_int8):
    tensors = random_qkv()
    tensors[zero].zero_()
    output = attnsel.attention(*tensors, backend=name)
    assert error(output, math_attention(*tensors)) < LOSSY_ERROR.get(name, 0.01)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("peak", [7136, 1e5])
def test_large_values(name, peak, plain_int8):
    query, key, value = random_qkv(keys=200)
    value = value.abs() * (peak / value.abs().max())
    output = attnsel.attention(query * 0.1, key, value, backend=name)
    assert error(output, math_attention(query * 0.1, key, value)) < LOSSY_ERROR.get(name, 0.01)
