"""`max_error`: every lossy call is checked, and the heads over budget are computed exactly."""

import pytest
import torch
import torch.nn.functional as F
from custom_models import Layer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, clustered, error, math_attention, math_lse, random_qkv, results

import attnsel
from attnsel.core.budget import parse_max_error
from benchmarks.errors.extreme_layers import HELD_OUT, TUNED_ON, head_errors

ON_GPU = DEVICE == "cuda"
KINDS = TUNED_ON | HELD_OUT
LOSSY = ["int8_fp8", *["int8_full", "int8", "sage", "kitchen"] * ON_GPU]
pytestmark = pytest.mark.usefixtures("plain_int8")


def routed(backend, **options):
    if isinstance(backend, str) and attnsel.check(backend):
        pytest.skip(f"{backend} is not available")
    layer = Layer()
    attnsel.set_backend(layer, backend, **options)
    return layer


def heads(count=2, length=2048 if ON_GPU else 512, **sizes):
    return random_qkv(1, count, length, length, 128, **sizes)


def worst_head(actual, expected):
    return head_errors(actual, expected).max().item()


def second_head_off_by(share):
    def attend(*tensors, **options):
        out = F.scaled_dot_product_attention(*tensors, **options)
        out[:, 1] *= 1 + share
        return out

    attnsel.register_backend("off", attend, exact=False)


@pytest.mark.parametrize("backend", LOSSY)
@pytest.mark.parametrize("kind", KINDS)
def test_a_later_extreme_layer_stays_within_the_budget(kind, backend):
    layer, tensors = routed(backend), heads(8 if ON_GPU else 2)
    layer(*tensors)
    assert not attnsel.report(layer).redone
    KINDS[kind](*tensors)
    out = layer(*tensors)
    assert worst_head(out, math_attention(*tensors)) < 1.4 * 0.05
    assert attnsel.report(layer).errors["Layer"] <= 0.05 and torch.equal(layer(*tensors), out)


@pytest.mark.parametrize("backend", ["int8_fp8", "int8_full", "int8_train"])
def test_balancing_leaves_nothing_to_redo_for_huge_key_channels(backend):
    layer, tensors = routed(backend), heads()
    KINDS["huge key channels"](*tensors)
    assert worst_head(layer(*tensors), math_attention(*tensors)) < 0.05
    assert not attnsel.report(layer).redone


@pytest.mark.parametrize("backend", LOSSY)
@pytest.mark.parametrize("form", ["plain", "causal", "padded", "grouped", "compiled"])
def test_only_the_bad_head_is_redone_and_the_report_says_so(form, backend):
    tensors = heads(4, kv_heads=2 if form == "grouped" else 4)
    tensors[0][:, 2] *= 40
    mask = torch.rand(1, 1, 1, len(tensors[1][0, 0]), device=DEVICE) < 0.8
    options = {"causal": {"is_causal": True}, "padded": {"attn_mask": mask}}.get(form, {})
    options |= {"enable_gqa": True}

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return F.scaled_dot_product_attention(*tensors, **options)

    routed(backend), attnsel.set_backend(model := Model(), backend)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if form == "compiled" else model
    with torch.no_grad():
        run(*tensors)
        errors = head_errors(run(*tensors), math_attention(*tensors, **options))[0]
    report = attnsel.report(model)
    assert errors.max() < 0.05
    if ON_GPU or form in ("plain", "compiled"):  # a CPU's stand-in is exact in the other forms
        # attnsel's own kernels pass over a hopeless head, with those that share its keys.
        count = 4 if form == "grouped" and backend.startswith("int8") else 2
        assert errors[2] < 0.004 < errors[0] and report.redone == {"Model": count}
        assert report.errors["Model"] == pytest.approx(errors.max().item(), rel=0.15)
        assert f"Heads redone exactly: Model ({count})" in str(report) and "of 0.05" in str(report)


def test_the_log_sum_exp_is_mended_too():
    routed("int8"), (tensors := heads())[0][:, 1].mul_(100)
    out, lse = attnsel.attention(*tensors, backend="int8", return_lse=True)
    assert worst_head(out, math_attention(*tensors)) < 0.02
    assert (lse - math_lse(*tensors[:2]))[0, 1].abs().max() < 0.01


@pytest.mark.parametrize("kind", KINDS if ON_GPU else ["logits x 100"])
def test_gradients_stay_within_twice_the_budget(kind):
    layer, tensors = routed("int8_train", training=True), heads(4 if ON_GPU else 2)
    gradient = torch.randn_like(tensors[0])
    results(layer, tensors, None, {}, gradient)
    assert not attnsel.report(layer).redone
    KINDS[kind](*tensors)
    actual = results(layer, tensors, None, {}, gradient)
    expected = results(math_attention, [x.double() for x in tensors], None, {}, gradient)
    fused = results(F.scaled_dot_product_attention, tensors, None, {}, gradient)
    for got, wanted, in_16_bits in zip(actual, expected, fused, strict=True):
        assert worst_head(got, wanted) < max(2.4 * 0.05, 1.5 * worst_head(in_16_bits, wanted))


@pytest.mark.parametrize("budget", [0.001, 0.03, 0.2])
@pytest.mark.parametrize(
    "where", ["model", "block", "call", "call in a layer", "varlen", "variable"]
)
def test_the_budget_can_be_given_everywhere(where, budget, monkeypatch):
    class Naming(torch.nn.Module):
        def forward(self, *tensors):
            return attnsel.attention(*tensors, max_error=budget)

    second_head_off_by(0.1)
    layer, tensors = Layer(), random_qkv(1, dtype=torch.float32)
    if where == "variable":
        monkeypatch.setenv("ATTNSEL_MAX_ERROR", f' "{budget}" ')
    if where == "block":
        with attnsel.use_backend(layer, "off", max_error=budget):
            out = layer(*tensors)
    elif where == "call":
        out = attnsel.attention(*tensors, backend="off", max_error=budget)
    elif where == "varlen":
        ends = [torch.tensor([0, x.shape[2]]) for x in tensors[:2]]
        tokens = [x[0].transpose(0, 1) for x in tensors]
        out = attnsel.varlen_attention(*tokens, *ends, 50, 77, backend="off", max_error=budget)
        out = out.transpose(0, 1)[None]
    else:
        layer = Naming() if where == "call in a layer" else layer
        attnsel.set_backend(layer, "off", max_error=budget if where == "model" else 0.9)
        out = layer(*tensors)
    assert worst_head(out, math_attention(*tensors)) == pytest.approx(
        0.1 * (budget > 0.1), abs=1e-4
    )


@pytest.mark.parametrize("grad_enabled", [False, True], ids=["in the graph", "in the op"])
def test_a_compiled_call_keeps_its_budget(grad_enabled):
    def attend(*tensors):
        return attnsel.attention(*tensors, backend="int8", max_error=0.005)

    routed("int8"), (tensors := heads())
    with torch.set_grad_enabled(grad_enabled):
        out = torch.compile(attend, backend="aot_eager", fullgraph=True)(*tensors)
    assert worst_head(out, math_attention(*tensors)) < 0.004


def test_a_registered_backend_is_checked_under_fast_and_not_by_name(clock):
    def attend(query, key, value, **options):
        out = F.scaled_dot_product_attention(query, key, value, **options)
        return out * (1.0 if query.abs().max() < 10 else 1.2)

    attnsel.register_backend("off", attend, exact=False)
    tensors = random_qkv(dtype=torch.float32, device="cpu")
    tensors[0] *= 10
    for name, expected in (("fast", 0), ("off", 0.2)):
        layer = routed(name)
        assert error(layer(*tensors), math_attention(*tensors)) == pytest.approx(expected, abs=1e-4)
        assert attnsel.report(layer).calls == {"off": 1}


def test_mending_never_writes_to_an_input():
    attnsel.register_backend("lazy", lambda query, *_, **__: query, exact=False)
    tensors = random_qkv()
    before = tensors[0].clone()
    out = attnsel.attention(*tensors, backend="lazy", max_error=0.05)
    assert error(out, math_attention(*tensors)) < 0.004 and torch.equal(tensors[0], before)


def test_a_call_that_cannot_be_checked_is_refused():
    second_head_off_by(0)
    with pytest.raises(attnsel.UnsupportedError, match="cannot be checked under dropout"):
        attnsel.attention(*random_qkv(), dropout_p=0.1, backend="off", max_error=0.05)


@pytest.mark.parametrize(
    "value", [0, -0.1, float("nan"), float("inf"), "0.05", True, [0.1]], ids=str
)
def test_a_budget_that_is_not_a_positive_number_is_refused(value):
    layer = Layer()
    with pytest.raises(attnsel.AttnselError, match=r"max_error is .*; pass a positive number"):
        attnsel.set_backend(layer, "fast", max_error=value)
    with pytest.raises(attnsel.AttnselError, match="max_error"):
        attnsel.attention(*random_qkv(), max_error=value)
    assert type(layer) is Layer


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "low", "%", "0%"])
def test_a_bad_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("ATTNSEL_MAX_ERROR", text)
    with pytest.raises(attnsel.AttnselError, match="max_error in ATTNSEL_MAX_ERROR is"):
        attnsel.set_backend(Layer(), "fast")


@settings(max_examples=40)
@given(
    st.integers(1, 99),
    st.sampled_from(["0.{:02}", "0,{:02}", ".{:02}", "{}%", "{} %", "{}E-2"]),
    st.sampled_from(["{}", " {}\n", '"{}"', "'{}' "]),
)
def test_a_budget_as_users_type_it(percent, number, around):
    text = around.format(number.format(percent))
    assert parse_max_error(text, "a test") == pytest.approx(percent / 100)


def test_a_budget_that_sparse_cannot_meet_is_met_exactly(monkeypatch):
    pytest.importorskip("triton")
    from test_sparse import make_quick

    make_quick(monkeypatch)
    tensors = clustered(600)
    for layer in (routed(attnsel.Sparse(0.0001)), routed("sparse", max_error=0.0001)):
        assert error(layer(*tensors), math_attention(*tensors)) < 0.003
        assert attnsel.report(layer).redone == {"Layer": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("audio", [1200, 2000])
def test_sparse_keeps_a_minority_of_rows_within_twice_the_budget(audio):
    """Video tokens fall into tight clusters. Audio attends to everything, so its rows are small."""
    query, key, value = tensors = heads(4, 40960)
    cluster = torch.arange(40960 - audio, device=DEVICE) // 640
    centres, values = torch.randn(2, 64, 128, device=DEVICE, dtype=torch.bfloat16)
    for x, means in ((query, 0.8 * centres), (key, 0.8 * centres), (value, values)):
        x[:, :, :-audio] = 0.6 * x[:, :, :-audio] + means[cluster]
    query[:, :, -audio:] *= 2.5
    out = routed(attnsel.Sparse(0.1))(*tensors)[:, :, -audio:]
    assert worst_head(out, math_attention(query[:, :, -audio:], key, value)) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["int8_fp8", "kitchen"])
def test_a_cuda_graph_mends_and_reports_each_replay_without_waiting(backend):
    layer, tensors, graph = routed(backend), heads(4), torch.cuda.CUDAGraph()
    layer(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        out = layer(*tensors)
    tensors[0][:, 1] *= 100
    graph.replay(), graph.replay()
    assert worst_head(out, math_attention(*tensors)) < 0.05
    assert attnsel.report(layer).redone == {"Layer": 2}


@pytest.mark.gpu
def test_fast_takes_a_kernel_that_can_meet_a_small_budget():
    layer, tensors = routed("fast", max_error=0.02), heads(8, 8192)
    layer(*tensors)
    report = attnsel.report(layer)
    assert "int8_fp8" not in report.calls and not report.redone
    assert "usual error of 0.04 is above max_error=0.02" in str(report)
