"""The table of known faults: each workaround is exact anywhere, and cures its fault on a GPU."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, error, math_attention, random_qkv, results, run_python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import attnsel
from attnsel import Gpu, Platform
from attnsel.adapters import known_faults, registry, sdpa_flash, sdpa_math
from attnsel.adapters.transforms import size_workarounds
from attnsel.compat import ops
from attnsel.core.platform import Package
from attnsel.core.spec import JIT_TRACER, CallSpec
from attnsel.planning import pipeline

GPU, LARGE = pytest.mark.gpu, pytest.mark.xdist_group("large")
OLD_CARD = Platform(accelerator="cuda", gpus=[Gpu("RTX 3090", (8, 6))], cudnn=(9, 10))


@pytest.fixture
def seen_by(monkeypatch):
    """Backend `spy`: a CPU kernel under another kernel's tag. It lists what reaches it."""

    def register(tag, real=None):
        def bind(spec):
            def forward(call):
                calls.append((call, spec))
                return passes.forward(call)

            passes = real.bind(spec)
            return passes._replace(forward=forward)

        real, calls = real or sdpa_math.kernel(), []
        kernel = dataclasses.replace(real, bind=bind, tags=(tag,), uneven_causal=tag != "cudnn")
        attnsel.register_backend("spy", print)
        registry._backends["spy"] = dataclasses.replace(
            sdpa_math.BACKEND, name="spy", load=lambda *_: kernel
        )
        return calls

    monkeypatch.setattr(pipeline, "probe", lambda *_: OLD_CARD)
    return register


def assert_exact(tensors, mask=None, **options):
    gradient = torch.randn_like(math_attention(*tensors, mask, **options))
    actual = results(attnsel.attention, tensors, mask, options | {"backend": "spy"}, gradient)
    assert max(map(error, actual, results(math_attention, tensors, mask, options, gradient))) < 1e-9


def doubles(*sizes, **more):
    return random_qkv(*sizes, dtype=torch.float64, device="cpu", **more)


def mask_of(form, batch, queries, keys):
    keep = torch.rand(batch, 1, 1 if form == "padding" else queries, keys) < 0.7
    keep[0] = False
    return {"none": None, "bias": torch.randn(keep.shape).double()}.get(form, keep)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("form", ["none", "padding", "dense", "bias"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (9, 1), (70, 64), (128, 192), (65, 64)])
def test_cudnn_meets_none_of_its_faulty_lengths(seen_by, queries, keys, form, causal):
    calls, tensors = seen_by("cudnn"), doubles(2, 4, queries, keys, 8, kv_heads=2)
    tensors[0][..., 3], tensors[1][:, 0, :, 3] = 20, -20
    mask = mask_of(form, 2, queries, keys)
    if causal and form == "bias":
        mask = mask.masked_fill(~torch.ones(queries, keys).tril().bool(), -torch.inf)
    assert_exact(tensors, mask, is_causal=causal and form != "bias", enable_gqa=True)
    for each, spec in calls:
        logits = each.query @ each.key.repeat_interleave(2, 1).mT * spec.softmax_scale
        is_safe = spec.causal or (each.mask is None and logits.logsumexp(3).min() > -88)
        assert each.query.shape[2] % 128 == 0 and each.key.shape[2] > 1
        assert each.key.shape[2] % 128 != 64 or is_safe


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("form", ["none", "padding", "dense"])
def test_no_part_of_a_split_call_passes_a_limit(seen_by, monkeypatch, form, causal):
    monkeypatch.setattr(size_workarounds, "LARGEST_GRID", 3)
    monkeypatch.setattr(size_workarounds, "LARGEST_OFFSET", 9000)
    calls, (query, key, value) = seen_by("efficient"), doubles(7, 4, 120, 100, 8)
    far = value.new_empty(7, 4, 100, 200)[..., :8].copy_(value)
    assert_exact([query, key, far], mask_of(form, 7, 120, 100), is_causal=causal)
    assert len(calls) > 7
    for each, _ in calls:
        assert max(each.query.shape[:2]) <= 3
        assert all(size_workarounds.span(x.shape, x.stride()) <= 9000 for x in each.tensors)
        assert each.mask is None or each.mask.numel() <= 9000


def test_a_call_that_no_fault_touches_gets_no_workaround():
    h100 = Platform(accelerator="cuda", gpus=[Gpu("H100", (9, 0))], cudnn=(9, 19))
    shape, strides = (2, 10, 4096, 64), (2621440, 64, 640, 1)
    spec = CallSpec(*[shape] * 3, *[strides] * 3, False, *[torch.bfloat16] * 3)
    for tag in ("cudnn", "efficient", "flash"):
        kernel = dataclasses.replace(sdpa_math.kernel(), tags=(tag,))
        assert known_faults.workarounds(kernel, h100, spec) == []


@pytest.mark.parametrize(
    ("backend", "call", "subject"),
    [
        ("cudnn", {"dropout": 0.1}, "dropout"),
        ("cudnn", {"dropout": 0.25}, None),
        ("flash3", {"deterministic": True, "training": True}, "training"),
        ("flash3", {"deterministic": True}, None),
    ],
)
def test_refusals(backend, call, subject):
    spec = CallSpec(*[(1, 1, 8, 256)] * 3, **call)
    found = known_faults.refusals(backend, OLD_CARD, spec)
    assert [each.subject for each in found] == [subject] * bool(subject)


@pytest.mark.parametrize("torch_flash", [False, True])
@pytest.mark.parametrize("error", [None, "undefined symbol"])
def test_torchs_flash_is_kept_from_jit_trace_beside_the_package(error, torch_flash):
    packages = (Package("flash-attn", "2.8.4", error),)
    platform = dataclasses.replace(OLD_CARD, packages=packages, torch_flash=torch_flash)
    spec = CallSpec(*[(1, 1, 8, 64)] * 3, opaque=JIT_TRACER, device=torch.device("cuda"))
    found = known_faults.refusals("flash", platform, spec)
    assert [each.subject for each in found] == ["layout"] * torch_flash


def test_every_fault_has_one_remedy_and_a_source():
    for fault in known_faults.KNOWN_FAULTS:
        assert bool(fault.workaround) != bool(fault.refusal) and fault.source


# ---- The real kernels. "windows" is sdpa with only the efficient kernel on, as torch is there.


def attend(*arguments, backend, **options):
    if backend != "windows" and attnsel.check(backend):
        pytest.skip(f"{backend} is not available")
    windows = backend == "windows"
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if windows else contextlib.nullcontext():
        return attnsel.attention(*arguments, **options, backend="sdpa" if windows else backend)


def draw(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


@GPU
@pytest.mark.parametrize("form", ["none", "padding", "dense", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(1088, 1088), (300, 192), (1, 128), (65, 64)])
@pytest.mark.parametrize("backend", ["cudnn", "sdpa", "auto"])
def test_gradients_when_every_logit_is_very_negative(backend, queries, keys, form):
    tensors = random_qkv(2, 4, queries, keys)
    mask = None if form in ("none", "causal") else mask_of(form, 2, queries, keys).cuda()
    options, gradient = {"is_causal": form == "causal"}, torch.randn_like(tensors[0])
    results(attend, tensors, mask, options | {"backend": backend}, gradient)  # auto settles first
    tensors[0][..., 3], tensors[1][..., 3] = 32, -32  # lowers each logit by 128
    actual = results(attend, tensors, mask, options | {"backend": backend}, gradient)
    expected = results(math_attention, tensors, mask, options, gradient)
    assert all(each.isfinite().all() for each in actual)
    # In the loud channel, a gradient is the rounding error of terms that cancel.
    assert max(error(a[..., 4:], b[..., 4:]) for a, b in zip(actual, expected, strict=True)) < 0.02


@GPU
@pytest.mark.parametrize("sizes", [(70000, 2), (1, 70000)], ids=["samples", "heads"])
@pytest.mark.parametrize("backend", ["sdpa", "auto", "cudnn", "efficient", "flash", "flash3"])
def test_more_than_65535(backend, sizes):
    x = draw(*sizes, 16, 40).requires_grad_()
    output = attend(x, x, x, backend=backend)
    (gradient,) = torch.autograd.grad(output.sum(), x)
    tail = x.detach()[-8:, -8:].requires_grad_()
    expected = math_attention(tail, tail, tail)
    assert error(output[-8:, -8:], expected) < 0.01
    assert error(gradient[-8:, -8:], torch.autograd.grad(expected.sum(), tail)[0]) < 0.02


@GPU
@pytest.mark.parametrize("backend", ["sdpa", "auto", "efficient", "xformers"])
def test_one_expanded_key_head_with_a_mask(backend):
    query, mask = draw(1, 8, 129, 512), torch.rand(1, 1, 129, 129, device=DEVICE) > 0.5
    key, value = (draw(1, 1, 129, 512).expand(-1, 8, -1, -1) for _ in range(2))
    output = attend(query, key, value, mask, backend=backend)
    assert error(output[:, :, -1], math_attention(query, key, value, mask)[:, :, -1]) < 0.02


@GPU
@LARGE
@pytest.mark.parametrize(
    "backend",
    ["efficient", "windows", "flash", "cudnn", "auto", "xformers", "flash3", "sage", "int8"],
)
def test_slices_of_a_fused_qkv_that_spans_more_than_2_to_the_31(backend):
    rows, margin = 120_000, 2**31  # a wrapped offset lands in the margin
    buffer = torch.zeros(margin + rows * 3 * 56 * 128, device=DEVICE, dtype=torch.bfloat16)
    fused = buffer[margin:].view(1, rows, 3, 56, 128)
    key, value = (fused[:, :, part, :2].transpose(1, 2).normal_() for part in (1, 2))
    query = draw(1, 2, 256, 128)
    limit = 0.08 if backend in ("sage", "int8") else 0.02
    assert (
        error(attend(query, key, value, backend=backend), math_attention(query, key, value)) < limit
    )


@GPU
@pytest.mark.parametrize("backend", ["sage", "sage_fp16_triton"])
@pytest.mark.parametrize("length", [257, 320, 321, 384])
def test_a_causal_call_after_nan_was_left_in_freed_memory(backend, length):
    """These kernels may read a scale past the end of a buffer. The error check redoes the head."""
    tensors = [draw(2, 2, length, 64) for _ in range(3)]
    attend(*tensors, is_causal=True, backend=backend)
    [torch.full((128,), torch.nan, device=DEVICE) for _ in range(2**14)]
    output = attend(*tensors, is_causal=True, backend=backend)
    assert error(output, math_attention(*tensors, is_causal=True)) < 0.04


@GPU
@LARGE
@pytest.mark.parametrize("backend", ["efficient", "windows", "cudnn", "auto"])
def test_a_dense_mask_of_more_than_2_to_the_32_elements(backend):
    torch.cuda.empty_cache()
    query, key, value = (draw(1, 1, 66_560, 64) for _ in range(3))
    frame = torch.arange(66_560, device=DEVICE) // 1024
    mask = (frame[:, None] == frame)[None, None]
    output = attend(query, key, value, mask, backend=backend)[:, :, -256:]
    assert error(output, math_attention(query[:, :, -256:], key, value, mask[:, :, -256:])) < 0.02


@GPU
@LARGE
def test_dropout_on_more_than_2_to_the_32_scores_is_repeated_by_the_backward():
    query, key, value = (draw(1, 20, 16384, 64).requires_grad_() for _ in range(3))
    output = attend(query, key, value, None, 0.5, backend="efficient")
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    shares = (gradient.double() * value).sum((0, 2, 3)) / output.double().square().sum((0, 2, 3))
    assert (shares - 1).abs().max() < 0.02  # the output is linear in the values


@GPU
@pytest.mark.parametrize("backend", ["auto", "sdpa", "windows"])
def test_grouped_heads_with_a_mask_build_no_score_matrix(backend):
    query, key, value = draw(1, 32, 8192, 64), draw(1, 8, 8192, 64), draw(1, 8, 8192, 64)
    mask = torch.rand(1, 1, 8192, 8192, device=DEVICE) > 0.1
    attend(query, key, value, mask, enable_gqa=True, backend=backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(query, key, value, mask, enable_gqa=True, backend=backend)
    assert torch.cuda.max_memory_allocated() - before < 2**30  # the scores would take 4 to 8 GiB


@GPU
def test_sdpa_passes_over_cudnn_where_it_would_round_the_dropout():
    query, key, _ = random_qkv(8, 8, 256, 64)
    identity = torch.eye(64, device=DEVICE, dtype=query.dtype).expand_as(key)
    weights = attend(query, key, identity, None, 0.1, backend="sdpa")
    assert (weights == 0).float().mean().item() == pytest.approx(0.1, abs=0.004)


@GPU
def test_a_layer_that_pins_cudnn_runs_in_float32():
    tensors = random_qkv(dtype=torch.float32)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = attnsel.attention(*tensors)
    assert error(output, math_attention(*tensors)) < 1e-4


@GPU
@pytest.mark.parametrize("backend", ["sdpa", "auto"])
def test_the_same_bits_and_strides_as_torch_where_no_fault_is_near(backend, monkeypatch):
    monkeypatch.setenv("ATTNSEL_MEASURE", "0")
    kernels = (
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    )
    for tensors in (random_qkv(), [x.contiguous() for x in random_qkv()]):
        for order in (kernels, kernels[1:] + kernels[:1], kernels[::-1]):
            with sdpa_kernel(list(order), set_priority=True):
                actual = attnsel.attention(*tensors, backend=backend)
                expected = F.scaled_dot_product_attention(*tensors)
            assert torch.equal(actual, expected) and actual.stride() == expected.stride()


@GPU
def test_attention_on_the_cpu_in_a_forked_worker_after_cuda_has_started():
    program = """
import torch, attnsel
torch.zeros(1, device="cuda")
collate = lambda _: attnsel.attention(*torch.randn(3, 1, 2, 8, 8))
loader = torch.utils.data.DataLoader(
    [0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"
)
print(*next(iter(loader)).shape)
"""
    result = run_python("-c", program)
    assert result.stdout.strip() == "1 2 8 8", result.stderr


def transformed_gradients(way, function, tensors, gradient):
    """Of q, k and v, which like `gradient` have a first dimension to map over."""

    def pulled_back(gradient, *tensors):
        return torch.func.vjp(function, *tensors)[1](gradient)

    if way == "backward through vmap":
        return results(lambda *x: torch.vmap(function)(*x[:3]), tensors, None, {}, gradient)[1:]
    if way == "vmap of vjp":
        return torch.vmap(pulled_back)(gradient, *tensors)
    return [*map(torch.stack, zip(*map(pulled_back, gradient, *tensors), strict=True))]


def gradients_in_many_layouts(like):
    dense = torch.randn_like(like)
    wider, mapped_last = torch.cat([dense] * 2, 4)[..., ::2], dense.movedim(0, 4).contiguous()
    return [dense, dense.contiguous(), wider, mapped_last.movedim(4, 0), dense[:1].expand_as(dense)]


WAYS = pytest.mark.parametrize("way", ["vjp", "backward through vmap", "vmap of vjp"])


@WAYS
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_cudnn_gets_one_layout_of_gradient_under_a_transform(way, seen_by):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "attention_for_cpu_backward" in str(op):
                are_dense.append(args[0].transpose(1, 2).is_contiguous())
            return op(*args, **kwargs or {})

    seen_by("cudnn", sdpa_flash.cpu_kernel())
    tensors, are_dense = [x.unflatten(0, (3, 2)) for x in doubles(6, 2, 128, 40, 8)], []
    for gradient in gradients_in_many_layouts(tensors[0]):
        with Watch():
            actual = transformed_gradients(
                way, lambda *x: attnsel.attention(*x, backend="spy"), tensors, gradient
            )
        expected = results(math_attention, tensors, None, {}, gradient)[1:]
        assert max(map(error, actual, expected)) < 1e-9
    assert len(are_dense) >= 5 and all(are_dense)


@GPU
@WAYS
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_cudnns_gradients_under_a_transform(way):
    tensors = [x.unflatten(0, (3, 2)) for x in random_qkv(6, 2, 128, 128)]
    for gradient in gradients_in_many_layouts(tensors[0]):
        actual = transformed_gradients(
            way, lambda *x: attend(*x, backend="cudnn"), tensors, gradient
        )
        expected = results(math_attention, tensors, None, {}, gradient)[1:]
        assert max(map(error, actual, expected)) < 0.012


@pytest.mark.parametrize("mask", [None, "bool", "float"])
def test_sdpa_keeps_a_transforms_gradients_from_cudnn(mask, monkeypatch):
    def as_on_hopper(query, key, value, mask, *_, **__):
        learned = mask is not None and mask.requires_grad
        return (SDPBackend.EFFICIENT_ATTENTION if learned else SDPBackend.CUDNN_ATTENTION).value

    def never(*_, **__):
        raise AssertionError("torch would have chosen cuDNN")

    tensors = [x.requires_grad_() for x in random_qkv(dtype=torch.float32, device="cpu")]
    masks = {"bool": torch.rand(2, 1, 1, 77) < 0.8, "float": torch.randn(2, 1, 1, 77)}
    tensors += [masks[mask]] if mask else []
    expected = math_attention(*tensors)
    monkeypatch.setattr(ops, "_choose", as_on_hopper)
    monkeypatch.setattr(ops, "SDPA", never)
    mapped = torch.vmap(lambda *x: attnsel.attention(*x, backend="int8,sdpa"))
    assert error(mapped(*(x[None] for x in tensors))[0], expected) < 1e-5


@GPU
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["cudnn", "sdpa_flash", "flash"])
def test_jit_trace_falls_past_a_kernel_that_it_cannot_record(backend):
    def trace(names):
        return torch.jit.trace(lambda *x: attnsel.attention(*x, backend=names), tuple(tensors))

    tensors = random_qkv()
    with pytest.raises(attnsel.UnsupportedError, match="tracer"):
        trace(backend)
    assert error(trace([backend, "sdpa"])(*tensors), math_attention(*tensors)) < 0.01
