"""The provided functions mean what the real ones do. test_provide.py tests how they get there."""

import ast
import inspect
import itertools
import os
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, LOSSY_ERROR, error, every_backend, math_attention, math_lse
from test_packages import real_source
from test_varlen import arguments, offsets

import attnsel
from attnsel.integrations.provided import (
    attn_bias,
    bert_padding,
    flash_attn,
    rotary,
    sageattention,
    xformers,
)

efficient = xformers.memory_efficient_attention
needs_archives = pytest.mark.skipif(
    "ATTNSEL_TEST_ARCHIVES" not in os.environ, reason="see docs/architecture.md"
)


def tokens_first(queries=13, keys=21, dtype=torch.float32, dim=16, training=True, batch=2):
    shapes = [(queries, 4), (keys, 2), (keys, 2)]
    tensors = [torch.randn(batch, *shape, dim, device=DEVICE).to(dtype) for shape in shapes]
    return [x.requires_grad_(training) for x in tensors]


def reference(q, k, v, mask=None, **options):
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    return math_attention(*tensors, mask, enable_gqa=True, **options).transpose(1, 2)


def flash_mask(queries, keys, causal=False, window_size=(-1, -1)):
    """As flash-attn's README defines it."""
    (left, right), aligned = window_size, torch.arange(queries)[:, None] + keys - queries
    distance = (torch.arange(keys) - aligned).to(DEVICE)
    right = 0 if causal else right
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def assert_same(actual, expected, leaves=(), limit=1e-5):
    assert actual.is_contiguous()
    assert error(actual, expected) < limit
    if leaves := [x for x in leaves if x.requires_grad]:
        gradient = torch.randn_like(actual)
        got = torch.autograd.grad(actual, leaves, gradient)
        wanted = torch.autograd.grad(expected, leaves, gradient.double())
        assert max(map(error, got, wanted)) < limit


@settings(max_examples=150)
@given(
    lengths=st.tuples(*[st.integers(1, 14)] * 2),
    window_size=st.tuples(*[st.sampled_from([-1, -1, 0, 1, 3, 12, 13, 40])] * 2),
    causal=st.booleans(),
)
def test_flash_attn_aligns_causal_and_windows_bottom_right(lengths, window_size, causal):
    tensors, mask = tokens_first(*lengths), flash_mask(*lengths, causal, window_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("attnsel.masks.blocks._BAND_ROWS", 4)
        out, lse, _ = flash_attn.flash_attn_func(
            *tensors, 0.0, 0.3, causal, window_size, return_attn_probs=True
        )
    assert_same(out, reference(*tensors, mask, scale=0.3), tensors, 2e-5)
    expected = math_lse(*[x.transpose(1, 2) for x in tensors[:2]], mask, scale=0.3)
    expected = expected.masked_fill(expected.isinf(), torch.inf).float()
    torch.testing.assert_close(lse, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lengths", [(70, 70), (30, 70), (70, 30), (3, 70)], ids=str)
@pytest.mark.parametrize("name", every_backend())
def test_every_backend_runs_bottom_right_causal(name, lengths, monkeypatch, plain_int8):
    monkeypatch.setenv("ATTNSEL_BACKEND", name)
    tensors = tokens_first(*lengths, torch.bfloat16, 64, name not in LOSSY_ERROR)
    expected = reference(*tensors, flash_mask(*lengths, causal=True))
    out = flash_attn.flash_attn_func(*tensors, causal=True)
    assert_same(out, expected, tensors, LOSSY_ERROR.get(name, 0.012))


def test_a_backend_without_masks_refuses_a_window_by_name(monkeypatch):
    monkeypatch.setenv("ATTNSEL_BACKEND", "sdpa_flash")
    tensors = tokens_first(40, 40, torch.bfloat16, 64, training=False)
    with pytest.raises(attnsel.UnsupportedError, match=r"window_size=\(4, 4\)"):
        flash_attn.flash_attn_func(*tensors, window_size=(4, 4))


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (2, 1)}], ids=["full", "causal", "window"]
)
@pytest.mark.parametrize(
    "lengths", [([6, 6], [9, 9]), ([6, 6], [9, 8]), ([9, 2, 0, 7], [4, 7, 3, 0])], ids=str
)
def test_varlen_aligns_within_each_sequence(lengths, options):
    call = arguments(*lengths)
    mask = torch.block_diag(*(flash_mask(*each, **options) for each in zip(*lengths, strict=True)))
    batch = [x[None] for x in call[:3]]
    out, lse, _ = flash_attn.flash_attn_varlen_func(*call, **options, return_attn_probs=True)
    assert_same(out, reference(*batch, mask)[0], call[:3])
    expected = math_lse(*[x.transpose(1, 2) for x in batch[:2]], mask)[0]
    torch.testing.assert_close(lse, expected.masked_fill(expected.isinf(), torch.inf).float())


def test_the_packed_forms():
    qkv = torch.randn(2, 9, 3, 2, 16, device=DEVICE, requires_grad=True)
    flat, cu, options = qkv.flatten(0, 1), offsets([9, 9]), (0.0, 0.3, True)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, cu, 9, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], cu, cu, 9, 9, *options),
    ):
        expected = reference(*qkv.unbind(2), is_causal=True, scale=0.3)
        assert_same(out.view(expected.shape), expected, [qkv])


def test_the_private_forward_gives_four_results():
    q, k, v = tokens_first(training=False)
    out, lse, _, _ = flash_attn._flash_attn_forward(
        q, k, v, 0.0, 0.3, True, 5, -1, 0.0, None, False
    )
    mask = flash_mask(13, 21, True, (5, -1))
    assert_same(out, reference(q, k, v, mask, scale=0.3))
    assert_same(lse, math_lse(q.transpose(1, 2), k.transpose(1, 2), mask, scale=0.3))


def test_unpad_attend_and_pad_again():
    tensors = tokens_first(7, 7)
    kept = torch.tensor([[1, 1, 0, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0, 0]], device=DEVICE)
    q, indices, cu, longest, used = bert_padding.unpad_input(tensors[0], kept)
    assert (cu.tolist(), cu.dtype, longest, used.tolist()) == ([0, 5, 7], torch.int32, 5, [5, 2])
    k, v = (bert_padding.index_first_axis(x.flatten(0, 1), indices) for x in tensors[1:])
    out = flash_attn.flash_attn_varlen_func(q, k, v, cu, cu, longest, longest)
    expected = reference(*tensors, kept.bool()[:, None, None]) * kept[..., None, None]
    assert_same(bert_padding.pad_input(out, indices, 2, 7), expected, tensors)


SAGE = [name for name in vars(sageattention) if name.startswith("sage") and "varlen" not in name]


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", SAGE)
def test_sage_is_exact_on_an_exact_backend(name, layout):
    tensors, function = tokens_first(), getattr(sageattention, name)
    mask = torch.rand(2, 1, 13, 21, device=DEVICE) > 0.3
    laid_out = [x.transpose(1, 2) if layout == "HND" else x for x in tensors]
    out, lse = function(
        *laid_out, layout, sm_scale=0.3, attn_mask=mask, return_lse=True, pv_accum_dtype="fp32"
    )
    expected = reference(*tensors, mask, scale=0.3)
    assert_same(out, expected.transpose(1, 2) if layout == "HND" else expected, tensors)
    assert error(lse, math_lse(*[x.transpose(1, 2) for x in tensors[:2]], mask, scale=0.3)) < 1e-5


def test_sage_aligns_causal_top_left():
    call = arguments([9, 4], [9, 6])
    mask = torch.block_diag(torch.ones(9, 9).tril(), torch.ones(4, 6).tril()).bool().to(DEVICE)
    expected = reference(*[x[None] for x in call[:3]], mask, scale=0.3)[0]
    assert_same(sageattention.sageattn_varlen(*call, True, 0.3), expected, call[:3])
    tensors = tokens_first()
    assert_same(sageattention.sageattn(*tensors, "NHD", True), reference(*tensors, is_causal=True))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("heads", [(), (3,), (2, 3)], ids=["3-D", "4-D", "5-D"])
def test_xformers_layouts(heads, has_bias):
    q, k, v = (
        torch.randn(2, length, *heads, dim, device=DEVICE, requires_grad=True)
        for length, dim in [(5, 16), (8, 16), (8, 24)]
    )
    bias = torch.randn(2, *heads, 5, 8, device=DEVICE) if has_bias else None
    expected = math_attention(*[x.movedim(1, -2) for x in (q, k, v)], bias, scale=0.3)
    assert_same(efficient(q, k, v, bias, 0.0, 0.3), expected.movedim(-2, 1), (q, k, v))


def test_xformers_keys_with_one_group_are_broadcast():
    q, k, v = (torch.randn(1, 5, groups, 3, 8, device=DEVICE) for groups in (2, 1, 1))
    assert error(efficient(q, k, v), efficient(q, k.expand_as(q), v.expand_as(q))) < 1e-5


def test_tokens_after_the_last_offset_belong_to_no_sequence():
    q, k, v = torch.randn(3, 8, 2, 16, device=DEVICE)
    ends = offsets([2, 4])
    out = flash_attn.flash_attn_varlen_func(q, k, v, ends, ends, 4, 4)
    expected = attnsel.varlen_attention(q[:6], k[:6], v[:6], ends, ends, 4, 4)
    assert error(out[:6], expected) < 1e-5 and not out[6:].any()


def test_a_call_in_parts_is_counted_once():
    class Windowed(torch.nn.Module):
        def forward(self, *tensors):
            return flash_attn.flash_attn_func(*tensors, window_size=(4, 4))

    layer, parts = Windowed(), []
    attnsel.register_backend("noting", lambda *x, **_: parts.append(x) or x[0])
    with attnsel.use_backend(layer, "noting"):
        layer(*tokens_first(5000, 5000, training=False, batch=1))
        assert attnsel.report(layer).calls == {"noting": 1} and len(parts) > 1


def blocks(make):
    return torch.block_diag(make(3, 7), make(6, 9), make(4, 5))


def top_left(*lengths):
    return flash_mask(*lengths).tril()


def bottom_right(*lengths):
    return flash_mask(*lengths, causal=True)


def padded_keys(make):
    parts = [make(*lengths) for lengths in [(3, 7), (6, 6), (4, 5)]]
    return torch.block_diag(*(torch.nn.functional.pad(x, (0, 7 - x.shape[1])) for x in parts))


def block_diagonal(module):
    return module.BlockDiagonalMask.from_seqlens([3, 6, 4], [7, 9, 5])


PADDED = ([3, 6, 4], 7, [7, 6, 5])
BIASES = {
    "lower": (lambda m: m.LowerTriangularMask(), lambda: top_left(13, 21)),
    "lower-right": (lambda m: m.LowerTriangularFromBottomRightMask(), lambda: bottom_right(13, 21)),
    "blocks": (block_diagonal, lambda: blocks(flash_mask)),
    "blocks-causal": (lambda m: block_diagonal(m).make_causal(), lambda: blocks(top_left)),
    "blocks-right": (lambda m: block_diagonal(m).make_causal_from_bottomright(),
                     lambda: blocks(bottom_right)),
    "padded": (lambda m: m.BlockDiagonalPaddedKeysMask.from_seqlens(*PADDED),
               lambda: padded_keys(flash_mask)),
    "padded-causal": (lambda m: m.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*PADDED),
                      lambda: padded_keys(bottom_right)),
}  # fmt: skip


@pytest.fixture(scope="module")
def real_biases():
    module = types.ModuleType("real_attn_bias")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        exec(real_source("xformers-*.whl", "xformers/ops/fmha/attn_bias.py"), vars(module))
    return module


@pytest.mark.parametrize("kind", BIASES)
def test_xformers_masks(kind):
    (make, dense), tensors = BIASES[kind], tokens_first(batch=1)
    assert_same(efficient(*tensors, make(attn_bias)), reference(*tensors, dense()), tensors)
    floats = make(attn_bias).materialize((2, 13, 21), device=DEVICE)
    assert floats.equal(torch.where(dense(), 0.0, -torch.inf).expand(2, -1, -1))


def test_xformers_causal_mask_with_a_bias():
    tensors, bias = tokens_first(batch=1), torch.randn(1, 4, 13, 21, device=DEVICE)
    mask = attn_bias.LowerTriangularMask().add_bias(bias)
    dense = bias.masked_fill(~top_left(13, 21), -torch.inf)
    assert mask.materialize(bias.shape, device=DEVICE).equal(dense)
    assert_same(efficient(*tensors, mask), reference(*tensors, dense), tensors)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_multiply_pairs_as_complex_numbers(interleaved):
    x, angles, offsets = torch.randn(2, 5, 3, 12), torch.randn(9, 4), torch.tensor([0, 3])
    real, imaginary = torch.arange(8).view(4, 2).T if interleaved else torch.arange(8).view(2, 4)
    turns = torch.exp(1j * angles[offsets[:, None] + torch.arange(5)])[:, :, None]
    turned, expected = torch.complex(x[..., real], x[..., imaginary]) * turns, x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    arguments = (angles.cos(), angles.sin(), interleaved, False, offsets)
    torch.testing.assert_close(rotary.apply_rotary_emb(x, *arguments), expected)
    packed = rotary.apply_rotary_emb(x.flatten(0, 1), *arguments, torch.tensor([0, 5, 10]), 5)
    torch.testing.assert_close(packed, expected.flatten(0, 1))
    quarter = rotary.apply_rotary_emb(x, torch.zeros(5, 6), torch.ones(5, 6), interleaved)
    assert rotary.rotate_half(x, interleaved).equal(quarter)


@needs_archives
@pytest.mark.parametrize("kind", BIASES)
def test_xformers_own_masks_mean_what_they_materialize(kind, real_biases):
    mask, tensors = BIASES[kind][0](real_biases), tokens_first(batch=1)
    dense = mask.materialize((13, 21), device=DEVICE)
    assert_same(efficient(*tensors, mask), reference(*tensors, dense))


def test_a_tensor_list_is_joined_and_split():
    tensors = [torch.randn(*size, 2, 8, device=DEVICE) for size in [(2, 3), (1, 5)]]
    mask, joined = attn_bias.BlockDiagonalMask.from_tensor_list(tensors)
    for out, x in zip(mask.split(efficient(joined, joined, joined, mask)), tensors, strict=True):
        assert_same(out, reference(x, x, x))


def test_autocast_does_not_change_the_dtype():
    tensors = tokens_first()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = flash_attn.flash_attn_func(*tensors)
    assert_same(out, reference(*tensors))


def test_dropout_is_applied():
    q, k, v = tokens_first(training=False)
    v = torch.ones_like(v)
    for out in (
        flash_attn.flash_attn_func(q, k, v, 0.5),
        sageattention.sageattn(q, k, v, "NHD", dropout_p=0.5),
        efficient(q, k, v, p=0.5),
    ):
        assert out.std() > 0.1 and abs(out.mean() - 1) < 0.2


class OtherMask(attn_bias.LowerTriangularMask):
    pass


@pytest.mark.parametrize(
    ("function", "options", "named"),
    [
        (flash_attn.flash_attn_func, {"softcap": 30.0}, "softcap"),
        (flash_attn.flash_attn_func, {"alibi_slopes": torch.ones(4)}, "alibi_slopes"),
        (flash_attn.flash_attn_func, {"dropout_p": 0.1, "return_attn_probs": True}, "return_attn"),
        (flash_attn.flash_attn_func, {"window_size": 3}, "window_size"),
        (flash_attn.flash_attn_with_kvcache, {}, "kvcache"),
        (lambda *x: flash_attn.flash_attn_varlen_func(*x, *[0] * 4, block_table=1), {}, "block_t"),
        (lambda q, *_: flash_attn.flash_attn_qkvpacked_func(q), {}, "qkv has shape"),
        (lambda q, k, v: flash_attn.flash_attn_func(q, k[:1], v[:1]), {}, "one batch size"),
        (sageattention.sageattn, {"window_size": (1, 1)}, "window_size"),
        (sageattention.sageattn, {"tensor_layout": "nhd"}, "tensor_layout"),
        (sageattention.sageattn, {"scale": 1.0, "sm_scale": 2.0}, "sm_scale"),
        (efficient, {"op": (object, None)}, "honour op"),
        (efficient, {"attn_bias": OtherMask()}, "OtherMask"),
        (efficient, {"attn_bias": torch.ones(2, 4, 13, 21).bool()}, "attn_bias is torch.bool"),
        (efficient, {"attn_bias": block_diagonal(attn_bias)}, "the batch is 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(function, options, named):
    with pytest.raises(attnsel.AttnselError, match=named):
        function(*tokens_first(), **options)


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


@needs_archives
@pytest.mark.parametrize(
    ("module", "source", "names"),
    [
        (flash_attn, ("flash_attn-*.tar.gz", "/flash_attn/flash_attn_interface.py"),
         ["flash_attn_func", "flash_attn_varlen_func", "_flash_attn_forward",
          "_flash_attn_varlen_forward"]),
        (rotary, ("flash_attn-*.tar.gz", "/flash_attn/layers/rotary.py"),
         ["apply_rotary_emb", "rotate_half"]),
        (rotary, ("flash_attn-*.tar.gz", "/flash_attn/ops/triton/rotary.py"), ["apply_rotary"]),
        (bert_padding, ("flash_attn-*.tar.gz", "/flash_attn/bert_padding.py"),
         ["unpad_input", "pad_input"]),
        (xformers, ("xformers-*.whl", "xformers/ops/fmha/__init__.py"),
         ["memory_efficient_attention"]),
        (sageattention, ("sageattention-*.whl", "sageattention/core.py"), ["sageattn_varlen"]),
    ],
)  # fmt: skip
def test_the_parameters_have_the_real_names_and_order(module, source, names):
    real = {getattr(each, "name", None): each for each in ast.parse(real_source(*source)).body}
    for name in names:
        assert positional(getattr(module, name)) == [each.arg for each in real[name].args.args]


def real(name):
    return pytest.importorskip(name, exc_type=ImportError)


def assert_agree(ours, theirs, leaves, *args, limit=0.012, **options):
    assert_same(ours(*args, **options), theirs(*args, **options).double(), leaves, limit)


@pytest.mark.gpu
@pytest.mark.parametrize("window_size", [(-1, -1), (40, 9), (-1, 9)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_the_real_flash_attn_agrees(causal, window_size):
    theirs, options = real("flash_attn"), {"causal": causal, "window_size": window_size}
    for lengths in itertools.product([130, 300], repeat=2):
        tensors = tokens_first(*lengths, torch.bfloat16, 64)
        functions = (flash_attn.flash_attn_func, theirs.flash_attn_func)
        assert_agree(*functions, tensors, *tensors, **options)
        lses = [each(*tensors, **options, return_attn_probs=True)[1] for each in functions]
        torch.testing.assert_close(*lses, atol=0.01, rtol=0)
    call = arguments([130, 9, 200], [150, 30, 100], torch.bfloat16, dim=64)
    functions = (flash_attn.flash_attn_varlen_func, theirs.flash_attn_varlen_func)
    assert_agree(*functions, call[:3], *call, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_the_real_sageattention_agrees(causal):
    theirs, options = real("sageattention"), {"is_causal": causal, "sm_scale": 0.1, "limit": 0.05}
    # In whole tiles, since known faults lie in a last tile that is not full.
    tensors = tokens_first(384, 384, torch.bfloat16, 64, training=False)
    assert_agree(sageattention.sageattn, theirs.sageattn, (), *tensors, "NHD", **options)
    call = arguments([128, 256], [128, 256], torch.bfloat16, training=False, dim=64)
    assert_agree(sageattention.sageattn_varlen, theirs.sageattn_varlen, (), *call, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in BIASES if "padded" not in kind])
def test_the_real_xformers_agrees(kind):
    ops = real("xformers.ops")
    q, k, v = tokens_first(dtype=torch.bfloat16, dim=64, batch=1)
    tensors, mask = (q[:, :, :2], k, v), BIASES[kind][0](ops.fmha.attn_bias)
    assert_agree(efficient, ops.memory_efficient_attention, (q, k, v), *tensors, mask)
