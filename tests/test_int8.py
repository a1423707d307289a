"""Every INT8 kernel variant that this machine can run, the GeForce ones included."""

import functools
import subprocess
import sys

import pytest
import torch
from custom_models import Layer
from support import DEVICE, error, math_attention, random_qkv

pytest.importorskip("triton")

import attnsel
from attnsel.core.cache import clear_caches
from attnsel.kernels import groups, verify
from attnsel.kernels.forward import hopper_schedule, reference, variants
from attnsel.kernels.program import recorded_for, run_once

HERE = variants.gpu_of(torch.device(DEVICE))
GEFORCE = variants.GpuInfo("GeForce RTX 4090", (8, 9), 128)
GPUS = {"own": (HERE, 0), "geforce": (GEFORCE, 0)}
if HERE.capability == (9, 0):
    GPUS["own-fallback"] = (HERE, -1)
FORMATS = {"int8": "float16", "int8_full": "int8"}
if HERE.capability >= (8, 9):
    FORMATS["int8_fp8"] = "e4m3"
GPU = pytest.mark.gpu


class Kernel:
    def __init__(self, gpu, rank, values):
        self.variant = lambda head_dim: variants.variants(gpu, head_dim, values)[rank]
        self.limit = {"float16": 0.015, "int8": 0.02, "e4m3": 0.045}[values]

    def __call__(self, query, key, value, keep=None, causal=False):
        head_dim = query.shape[-1]
        forward = self.variant(head_dim).forward
        launcher = functools.partial(forward, causal=causal, scale=head_dim**-0.5)
        return run_once(launcher, query, key, value, keep)[0]

    def error(self, query, key, value, keep=None, causal=False):
        mask = None if keep is None else keep[:, None, None]
        expected = math_attention(query, key, value, mask, is_causal=causal, enable_gqa=True)
        return error(self(query, key, value, keep, causal), expected)


def is_distinct(gpu, name):
    """int8_full has one kernel, with one tiling for wgmma and one for the rest."""
    return name != "int8_full" or gpu == "geforce" or (gpu == "own" and HERE.has_wgmma)


@pytest.fixture(params=[(g, f) for g in GPUS for f in FORMATS if is_distinct(g, f)], ids="-".join)
def kernel(request):
    gpu, formats = request.param
    return Kernel(*GPUS[gpu], FORMATS[formats])


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_kernel_does_the_reference_arithmetic(kernel, dim):
    tensors = random_qkv(1, 1, 70, 300, dim, torch.float16)
    tensors[2][..., :2] += torch.tensor([5, -5], device=DEVICE)
    expected = reference.attention(*tensors, dim**-0.5, kernel.variant(dim).formats)
    quantisation = error(expected, math_attention(*tensors))
    assert error(kernel(*tensors), expected) < quantisation / 3


@pytest.mark.parametrize("value_mean", [0, 2])
def test_gaussian_error(kernel, value_mean):
    query, key, value = random_qkv(1, 1, 128, 32760 if DEVICE == "cuda" else 1000, 128)
    assert kernel.error(query, key, value + value_mean) < kernel.limit


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 1),
        (1, 77),
        (77, 1),
        (127, 129),
        (129, 127),
        (193, 256),
        pytest.param(4609, 4609, marks=GPU),
    ],
)
def test_lengths_with_grouped_heads(kernel, queries, keys, causal):
    batch = 3 if DEVICE == "cuda" else 1
    kv_heads = 2 if DEVICE == "cuda" or queries == 1 else 1  # Triton's interpreter is slow
    tensors = random_qkv(batch, 2 * kv_heads, queries, keys, 128, kv_heads=kv_heads)
    assert kernel.error(*tensors, causal=causal) < 1.1 * kernel.limit


def test_hidden_keys_have_no_effect(kernel):
    query, key, value = random_qkv(3, 1, 70, 300, 128)
    keep = torch.rand(3, 300, device=DEVICE) < torch.tensor([[0.9], [0.2], [0.0]], device=DEVICE)
    assert kernel.error(query, key, value, keep) < kernel.limit
    output = kernel(query, key, value, keep)
    hidden = ~keep[:, None, :, None]
    poisoned = (x.masked_fill(hidden, float("nan")) for x in (key, value))
    assert torch.equal(kernel(query, *poisoned, keep), output)
    assert not output[2].any()


@pytest.mark.parametrize("zero", [0, 1, 2], ids=["query", "key", "value"])
def test_zeros(kernel, zero):
    tensors = random_qkv(1, 1, 64, 200, 128)
    tensors[zero].zero_()
    assert kernel.error(*tensors) < kernel.limit


@pytest.mark.parametrize("peak", [1e-20, 7136, 1e5, 1e30])
def test_flat_attention_over_extreme_values_does_not_overflow(kernel, peak):
    query, key, value = random_qkv(1, 1, 64, 200, 128)
    value = value.sign() * peak
    value[:, :, :100] = peak  # a whole tile of one sign, under equal weights
    value[:, :, 100:180] = -peak
    assert (
        error(kernel(query * 0, key, value) / peak, math_attention(query * 0, key, value) / peak)
        < kernel.limit
    )


def test_a_large_mean_does_not_swamp_the_values(kernel):
    query, key, value = random_qkv(1, 1, 64, 200, 128, torch.float16)
    expected = math_attention(query * 3, key, value + 20)
    assert error(kernel(query * 3, key, value + 20) - 20, expected - 20) < 0.06


def test_scaling_values_by_a_power_of_two_is_exact(kernel):
    query, key, value = random_qkv(1, 1, 64, 200, 128)
    assert torch.equal(kernel(query, key, value * 2**14), kernel(query, key, value) * 2**14)


def test_float16_keys_at_the_edge_of_their_range(kernel):
    query, key, value = random_qkv(1, 1, 64, 200, 128, torch.float16)
    key = (key.float() * 2e4 + 3e4).clamp(-65504, 65504).half()
    assert kernel.error(query / 2000, key, value) < 8 * kernel.limit


@pytest.mark.parametrize("gain", [1e3, 1e8])
def test_huge_logits_pick_the_best_key(kernel, gain):
    _, key, value = random_qkv(1, 1, 64, 300, 128)
    assert kernel.error(key[:, :, ::4] * gain, key, value) < kernel.limit


def test_outlier_channels_do_not_swamp_the_others(kernel):
    query, key, value = random_qkv(1, 1, 64, 300, 128)
    query[..., 5] *= 8
    key[..., 70] *= 8
    assert kernel.error(query, key, value) < 1.5 * kernel.limit


def test_a_sink_does_not_erase_a_long_flat_tail(kernel):
    keys = 75600 if DEVICE == "cuda" else 2000
    query, key, value = random_qkv(1, 1, 64, keys, 128)
    query, key = query * 0.3, key * 0.3
    query[..., 0], key[..., 0], key[:, :, 0, 0] = 12, 0, 13.2  # the sink leads by 14 nats
    value = value + 2
    value[:, :, 0] = 0  # so all of the output comes from the tail
    assert kernel.error(query, key, value) < 0.1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("which", [0, 1, 2], ids=["query", "key", "value"])
def test_a_non_finite_input_shows_in_its_own_head(kernel, which, bad):
    tensors = random_qkv(1, 2, 64, 200, 128) if DEVICE == "cuda" else random_qkv(1, 2, 16, 130)
    tensors[which][0, 1, 9, 3] = bad
    output = kernel(*tensors)
    assert not output[0, 1][~math_attention(*tensors)[0, 1].isfinite()].isfinite().any()
    assert output[0, 1].isnan().any()
    assert output[0, 0].isfinite().all()


def test_op_has_a_true_schema_and_shape_function():
    arguments = (*random_qkv(1, 1, 20, 30), None, "int8", False, 0.1, 0.05)
    checks = ("test_schema", "test_faketensor")
    outcome = torch.library.opcheck(torch.ops.attnsel.kernel, arguments, test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


def test_op_refuses_what_would_read_out_of_bounds():
    query, key, value = random_qkv()
    for wrong in (value[:, :, :5], value[:1], value.float(), value[..., :8]):
        with pytest.raises(attnsel.AttnselError):
            torch.ops.attnsel.kernel(query, key, wrong, None, "int8", False, 0.1, 0.05)


@pytest.fixture
def unverified_variants():
    verify.forward_variant.cache_clear()
    clear_caches()
    yield
    verify.forward_variant.cache_clear()
    clear_caches()


def fails_to_compile(*_):
    raise RuntimeError("ptxas fatal: no Gluon today\n\nRepro command: " + "ptxas " * 99)


def computes_zeros(program, operands, output, *_):
    program.call(torch.Tensor.zero_, output)


@pytest.mark.parametrize(
    ("attend", "cause"), [(fails_to_compile, "no Gluon today"), (computes_zeros, "error of 1.00")]
)
def test_a_bad_kernel_gives_way_and_the_report_says_so(
    monkeypatch, unverified_variants, attend, cause
):
    good = variants.variants(HERE, 64, "float16")[-1]
    bad = good._replace(name="Hopper kernel", attend=attend)
    monkeypatch.setattr(variants, "variants", lambda *_: [bad, good])
    monkeypatch.setenv("COLUMNS", "300")
    layer, tensors = Layer(), random_qkv()
    attnsel.set_backend(layer, "int8")
    assert error(layer(*tensors), math_attention(*tensors)) < 0.015
    assert "portable kernel, since the Hopper kernel" in str(attnsel.report(layer))
    assert cause in str(attnsel.report(layer))

    monkeypatch.setattr(variants, "variants", lambda *_: [bad])
    with pytest.raises(attnsel.UnsupportedError, match=cause):
        layer(*random_qkv(dim=32))


@pytest.mark.parametrize("heads", [1, 5, 12, 24, 300])
@pytest.mark.parametrize("length", [1, 77, 193, 4608, 32760])
def test_schedule_has_an_item_for_every_row(heads, length):
    plan = hopper_schedule.schedule(heads, length, 132)
    wide, narrow = (-(-length // (64 * groups)) for groups in (3, plan.narrow_groups))
    assert 0 <= plan.wide_heads <= heads
    assert plan.items == plan.wide_heads * wide + (heads - plan.wide_heads) * narrow


def test_schedule_spreads_the_last_round_of_flux():
    assert hopper_schedule.schedule(24, 4608, 132) == (4 * 132 + 72, 22, 2)


@GPU
@pytest.mark.parametrize("shape", [(1, 24, 4608, 128), (7, 40, 300, 64), (1, 9, 3000, 128)])
def test_several_rounds_of_a_persistent_grid(kernel, shape):
    batch, heads, length, dim = shape
    tensors = random_qkv(batch, heads, length, 333, dim)
    output, expected = kernel(*tensors), math_attention(*tensors)
    row_errors = (output - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert row_errors.max() < 5 * kernel.limit
    assert all(torch.equal(kernel(*tensors), output) for _ in range(5))


BUSY = """
import torch
x = torch.randn(8192, 8192, device="cuda").half()
print(flush=True)
while True:
    x @ x
"""


@GPU
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("dim", [64, 128])
def test_the_same_bits_while_another_process_preempts_the_kernels(dim):
    tensors = random_qkv(8, 2, 8192, 8192, dim)

    def trained():  # dQ is summed with atomics
        query, *leaves = (x.detach().requires_grad_() for x in tensors)
        output = attnsel.attention(query, *leaves, backend="int8_train")
        return torch.cat([output, *torch.autograd.grad(output, leaves, tensors[0])])

    names = [*FORMATS, attnsel.Sparse(density=0.5)]
    calls = {name: functools.partial(attnsel.attention, *tensors, backend=name) for name in names}
    calls["int8_train"] = trained
    expected = {name: call() for name, call in calls.items()}
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            for name, call in calls.items():
                assert sum((call() != expected[name]).sum() for _ in range(300)) == 0, name
            assert other.poll() is None
        finally:
            other.kill()


@GPU
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("long", ["queries", "keys"])
def test_more_than_2_to_the_31_elements(kernel, long):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    large = torch.randn(1, 2**17 + 3, 130, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
    query, key, value = random_qkv(1, 130, 64, 130, 128)
    tensors = (large, key, value) if long == "queries" else (query, large, large.flip(3))
    output = kernel(*tensors)[:, -1:, -64:].clone()
    expected = math_attention(tensors[0][:, -1:, -64:], *(x[:, -1:] for x in tensors[1:]))
    del large, tensors
    torch.cuda.empty_cache()
    assert error(output, expected) < 1.2 * kernel.limit


@GPU
def test_a_new_length_compiles_nothing(kernel, monkeypatch):
    import triton

    def run(batch, heads, queries, keys):
        tensors = [x.contiguous() for x in random_qkv(batch, heads, queries, keys, 40)]
        return kernel.error(*tensors, torch.ones(batch, keys, dtype=torch.bool, device="cuda"))

    run(2, 2, 77, 77)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **k: compiled.append(k["repr"])
    )
    errors = [run(*sizes) for sizes in [(1, 1, 1, 1), (16, 16, 128, 256), (1, 3, 4609, 1001)]]
    assert compiled == []
    assert max(errors) < 1.1 * kernel.limit


@GPU
@pytest.mark.parametrize("name", FORMATS)
def test_padding_never_waits_for_the_gpu_and_replays_in_a_cuda_graph(name):
    tensors = random_qkv(2, 4, 500, 700, 128)
    keep = torch.rand(2, 1, 1, 700, device="cuda") < 0.8
    attnsel.attention(*tensors, keep, backend=name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        attnsel.attention(*tensors, keep, backend=name)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attnsel.attention(*tensors, keep, backend=name)
    for tensor in tensors:
        tensor.normal_()
    keep.copy_(torch.rand_like(keep, dtype=torch.float32) < 0.3)
    graph.replay()
    assert torch.equal(output, attnsel.attention(*tensors, keep, backend=name))


@GPU
@pytest.mark.parametrize("name", [*FORMATS, "sage"])
def test_side_stream(name):
    if attnsel.check(name):
        pytest.skip(f"{name} is not available")
    tensors = random_qkv(2, 4, 500, 700, 128)
    expected = attnsel.attention(*tensors, backend=name)
    late = [torch.zeros_like(x) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read the zeros
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        output = attnsel.attention(*late, backend=name).clone()
    torch.cuda.synchronize()
    assert torch.equal(output, expected)


def test_channels_are_balanced(kernel):
    query, key, value = random_qkv(1, 2, 64, 200, 40, torch.float16, kv_heads=1)
    query[..., :4] /= 200
    key[..., :4] *= 200
    assert kernel.error(query, key, value) < kernel.limit


def test_a_head_that_is_sure_to_miss_the_budget_is_skipped(kernel):
    query, key, value = random_qkv(1, 2, 64, 200, 128)
    query[:, 1] *= 100
    launcher = functools.partial(kernel.variant(128).forward, causal=False, scale=128**-0.5)
    (output,) = run_once(functools.partial(launcher, max_error=0.05), query, key, value, None)
    assert output[:, 1].isnan().all() and torch.equal(output[:, 0], kernel(query, key, value)[:, 0])


@pytest.mark.parametrize("parts", [2, 4])
def test_running_the_heads_in_groups_changes_no_bit(parts, monkeypatch):
    tensors = (*random_qkv(2, 4, 21, 33, kv_heads=2), torch.rand(2, 33, device=DEVICE) < 0.8)
    forward = variants.variants(HERE, 64, "float16")[0].forward
    launcher = functools.partial(forward, causal=False, scale=0.1, lse=True)
    whole = recorded_for(launcher, *tensors)
    monkeypatch.setattr(groups, "QUERY_BYTES", tensors[0].nbytes // parts)
    assert all(map(torch.equal, run_once(launcher, *tensors), whole(*tensors)))
