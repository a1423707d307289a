"""Compiled sampling is planned while it is traced, so that the graph holds the kernel itself."""

import custom_models as models
import pytest
import torch
from custom_models import INPUT, Layer, Net, assert_close
from support import DEVICE, LOSSY_ERROR, error, every_backend, math_attention, random_qkv
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.adapters.transforms import size_workarounds

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 always takes the custom op"),
    pytest.mark.usefixtures("marked_backends", "plain_int8"),
]
HOST_OP = "attnsel.attend.default"


class Graphs(list):
    """A compiler that lists the ops of each forward graph."""

    def __init__(self):
        def note(graph, _):
            self.append({str(node.target) for node in graph.graph.nodes})
            return graph

        self.backend = aot_autograd(fw_compiler=note, keep_inference_input_mutations=True)


def compiled_layer(backend, **options):
    layer, graphs = Layer(), Graphs()
    attnsel.set_backend(layer, backend)
    layer.compile(backend=graphs.backend, fullgraph=True, **options)
    return layer, graphs


@torch.no_grad()
@pytest.mark.parametrize("form", ["plain", "causal", "grouped", "padded", "odd head dim"])
@pytest.mark.parametrize("name", ["auto", "fast", *every_backend()])
def test_any_length_runs_on_the_first_graph_and_is_counted(name, form):
    twins = ("fast", "sdpa_flash", "int8_fp8", "int8_full", "int8_train")
    if DEVICE == "cpu" and form != "plain" and name in twins:
        pytest.skip("on a CPU, it is traced as auto, flash or int8 is")
    layer, graphs = compiled_layer(name, dynamic=True)
    sizes = {"grouped": {"heads": 4, "kv_heads": 2}, "odd head dim": {"dim": 20}}.get(form, {})
    options = {"causal": {"is_causal": True}, "grouped": {"enable_gqa": True}}.get(form, {})
    for keys in (77, 90, 100):
        tensors = random_qkv(queries=keys - 7, keys=keys, **sizes)
        tensors += [torch.rand(2, 1, 1, keys, device=DEVICE) < 0.7] * (form == "padded")
        expected = math_attention(*tensors, **options)
        assert error(layer(*tensors, **options), expected) < LOSSY_ERROR.get(name, 0.01)
    assert len(graphs) == 1 and sum(attnsel.report(layer).calls.values()) == 3
    in_graph = ("auto", "fast", "sdpa", "sdpa_flash", "int8", "int8_fp8", "int8_full", "cudnn")
    if name in in_graph and form == "plain":
        assert HOST_OP not in graphs[0]


@torch.no_grad()
def test_a_mask_that_must_be_read_and_a_registered_function_take_the_op():
    tensors, mask = random_qkv(), torch.rand(2, 1, 1, 77, device=DEVICE) < 0.7
    for backend, arguments in (("flash", [*tensors, mask]), ("x2", tensors)):
        layer, graphs = compiled_layer(backend)
        layer(*arguments)
        assert HOST_OP in graphs[0] and attnsel.report(layer).calls == {backend: 1}


@torch.no_grad()
def test_a_switch_takes_effect_and_a_switch_back_compiles_nothing():
    (layer, graphs), tensors = compiled_layer("sdpa"), random_qkv()
    for backend in ("sdpa", "fp32", "x2", "sdpa", "fp32"):
        attnsel.set_backend(layer, backend)
        out = layer(*tensors)
        assert attnsel.report(layer).calls == {backend: 1}
        assert torch.equal(out, attnsel.attention(*tensors, backend=backend))
    assert len(graphs) == 3


@torch.no_grad()
def test_identical_blocks_share_a_graph_and_keep_their_own_counts():
    model, graphs = Net(depth=12), Graphs()
    attnsel.set_backend(model, "sdpa")
    for block in model.blocks:
        block.compile(backend=graphs.backend, fullgraph=True)
    assert_close(model(INPUT), Net(depth=12)(INPUT))
    model.blocks[3](INPUT)
    counts = [each["sdpa"] for each in attnsel.report(model).layers.values()]
    assert counts == [1, 1, 1, 2] + [1] * 8 and len(graphs) == 1 and HOST_OP not in graphs[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_under_inductor(mode):
    model, plain, x = Net().to(DEVICE), Net().to(DEVICE), INPUT.to(DEVICE)
    attnsel.set_backend(model, "auto")
    model.compile(fullgraph=True)
    with mode():
        for _ in range(3):
            assert_close(model(x), plain(x), 1e-3)
    assert sum(attnsel.report(model).calls.values()) == 6


def test_a_graph_from_sampling_does_not_serve_a_reentrant_checkpoints_first_pass():
    """That pass has gradients off too, but its recompute must find its plan."""
    model, graphs = Net(models.Direct), Graphs()
    attnsel.set_backend(model, "sdpa")
    for block in model.blocks:
        block.compile(backend=graphs.backend, fullgraph=True)
    x = INPUT.clone().requires_grad_()
    with torch.no_grad():
        model.blocks[0](x)
    out = checkpoint(model.blocks[0], x, use_reentrant=True)
    attnsel.set_backend(model, "x2")
    out.sum().backward()
    assert_close(x.grad, torch.autograd.grad(Net().blocks[0](x).sum(), x)[0])
    assert [HOST_OP in each for each in graphs[:2]] == [False, True]


@torch.no_grad()
def test_a_refusal_is_the_eager_one():
    layer, _ = compiled_layer("flash")
    with pytest.raises(attnsel.UnsupportedError, match="flash cannot run Layer"):
        layer(*random_qkv(dtype=torch.float32))


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("name", ["cudnn", "efficient", "sdpa"])
def test_a_size_that_needs_a_workaround_leaves_the_first_graph(name):
    layer, graphs = compiled_layer(name, dynamic=True)
    for batch, queries, keys in [
        (2, 50, 77),
        (size_workarounds.LARGEST_GRID + 9, 5, 7),
        (2, 50, 1),
    ]:
        tensors = random_qkv(batch, 3, queries, keys)
        assert error(layer(*tensors), math_attention(*tensors)) < 0.01
    assert HOST_OP not in graphs[0] and HOST_OP in graphs[1]


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("name", ["auto", "cudnn", "int8_fp8", "int8_full"])
def test_one_cuda_graph_holds_the_call_and_counts_its_replays(name):
    from torch._dynamo.utils import counters

    if attnsel.check(name):
        pytest.skip(f"{name} is not available")
    layer, skips = Layer(), counters["inductor"]["cudagraph_skips"]
    attnsel.set_backend(layer, name)
    layer.compile(mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        tensors = random_qkv(2, 4, 500, 700, 128)
        assert error(layer(*tensors), math_attention(*tensors)) < LOSSY_ERROR.get(name, 0.01)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(*tensors)
    assert not [
        each.name for each in profile.events() if "attention" in each.name or "attnsel" in each.name
    ]
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert sum(attnsel.report(layer).calls.values()) == 6


@pytest.mark.gpu
def test_the_timer_for_compiled_calls_leaves_the_host_out(monkeypatch):
    from attnsel.planning.autotune import timing

    timed, timer = [], timing.gpu_seconds_per_call
    monkeypatch.setattr(timing, "gpu_seconds_per_call", lambda *x: timed.append(x) or timer(*x))
    layer, tensors = Layer(), random_qkv()
    attnsel.set_backend(layer, "auto")
    with torch.no_grad():
        expected = layer(*tensors)
        assert not timed
        torch._dynamo.reset()
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert error(compiled(*tensors), expected) < 0.01 and timed
