"""What only shows on a GPU: CUDA's autocast, backward on another thread, and CUDA graphs."""

import itertools
import re

import pytest
import torch
from custom_models import INPUT, Layer, Net, assert_close
from support import ScaledQuery, error, math_attention, random_qkv, results
from tiny_models import MODELS, run

import attnsel

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("backend", ["flash", "cudnn", "efficient", "auto"])
def test_checkpointed_training_with_a_padded_batch_under_autocast(
    backend, compiled, every_call_large
):
    def gradients():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(model, inputs).float().square().sum()
        loss.backward()
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        return torch.cat([each.flatten() for each in found])

    model, inputs = MODELS["qwen_image"](head_dim=64, device="cuda")
    expected = gradients()
    attnsel.set_backend(model, backend, mask="padding", autocast=torch.bfloat16, training=True)
    model.enable_gradient_checkpointing()
    if compiled:
        torch._dynamo.reset()
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    assert error(gradients(), expected) < 0.02
    report = attnsel.report(model)
    assert sum(report.calls.values()) == 4
    exact = {each.name for each in attnsel.backends() if each.exact} - {"math", "fp32"}
    assert set(report.calls) <= (exact if backend == "auto" else {backend})
    assert not [each for each in report.skipped if each.subject == "trial"]


@pytest.mark.usefixtures("marked_backends")
@torch.no_grad()
def test_a_switch_takes_effect_under_inductors_cuda_graphs():
    model, plain, x = Net().cuda(), Net().cuda(), INPUT.cuda()
    model.compile(mode="reduce-overhead", fullgraph=True)
    for factor in (2, 3):
        attnsel.set_backend(model, f"x{factor}")
        with ScaledQuery(factor):
            expected = plain(x)
        for _ in range(4):
            assert_close(model(x), expected, 1e-3)
        assert attnsel.report(model).calls == {f"x{factor}": 8}


@pytest.mark.parametrize("backend", ["auto", "fast"])
def test_a_measured_call_replays_in_a_cuda_graph_with_another_mask(backend, every_call_large):
    tensors = random_qkv(2, 4, 500, 700, 128)
    keep = torch.rand(2, 1, 1, 700, device="cuda") < 0.8
    attnsel.attention(*tensors, keep, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attnsel.attention(*tensors, keep, backend=backend)
    keep[0], keep[1, ..., 100:] = False, False
    graph.replay()
    assert error(output, math_attention(*tensors, keep)) < 0.01


@pytest.mark.skipif(bool(attnsel.check("cudnn", training=True)), reason="needs cuDNN")
@pytest.mark.parametrize("sixteenths", [1, 2, 3, 8, 15])
def test_cudnn_drops_the_same_weights_with_gradients_as_without(sixteenths):
    tensors, outputs = random_qkv(), []
    for gradient in (None, torch.randn_like(tensors[0])):
        torch.manual_seed(0)
        options = {"backend": "cudnn", "dropout_p": sixteenths / 16}
        outputs.append(results(attnsel.attention, tensors, None, options, gradient)[0])
    assert error(*outputs) < 0.002


@pytest.mark.parametrize("backend", ["sdpa", "auto"])
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "padded"])
def test_backward_through_vmap(backend, masked):
    def mapped(query, key, value, mask):
        halves = (x.unflatten(0, (2, 2)) for x in (query, key, value))
        return torch.vmap(lambda *x: attnsel.attention(*x, mask, backend=backend))(*halves).flatten(
            0, 1
        )

    tensors = random_qkv(4, 2, 128, 128)
    mask = torch.rand(1, 1, 1, 128, device="cuda") < 0.8 if masked else None
    gradient = torch.randn_like(tensors[0])
    actual, expected = (results(f, tensors, mask, {}, gradient) for f in (mapped, math_attention))
    assert max(map(error, actual, expected)) < 0.012


@pytest.mark.parametrize("backend", ["auto", "fast", "flash", "cudnn"])
@pytest.mark.parametrize("training", [False, True], ids=["sampling", "training"])
def test_masks_that_a_busy_gpu_has_yet_to_write(backend, training):
    tensors, keys = random_qkv(2, 24, 2100, 2100, 128), torch.arange(2100, device="cuda")
    gradient = torch.randn_like(tensors[0]) if training else None
    captions = [(9, 300), (20, 31), (77, 5), (100, 2), (None, 7), *[(40, 50)] * 8, (41, 50)]
    masks = torch.stack(
        [(keys >= 300) | (keys < n) if n else keys < 0 for c in captions for n in c]
    )
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream, mask in itertools.product(streams, masks.view(-1, 2, 1, 1, 2100)):
        with torch.cuda.stream(stream):
            late = ~mask
            torch.cuda._sleep(10**7)
            late.logical_not_()
            actual = results(attnsel.attention, tensors, late, {"backend": backend}, gradient)
            expected = results(math_attention, tensors, mask, {"dtype": torch.float32}, gradient)
            assert max(map(error, actual, expected)) < (0.05 if backend == "fast" else 0.01)


@pytest.mark.parametrize("training", [False, True], ids=["sampling", "training"])
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "padded"])
def test_no_built_in_candidate_fails_its_trial(training, masked):
    layer = Layer()
    attnsel.set_backend(layer, "fast")
    tensors = [x.requires_grad_(training) for x in random_qkv(2, 24, 2100, 2100, 128)]
    layer(*tensors, torch.rand(2, 1, 1, 2100, device="cuda") < 0.8 if masked else None)
    report = attnsel.report(layer)
    print(report)
    assert "Measured 2x24x2100x128" in str(report)
    assert not re.search(r"\bint8 \d", str(report)), "it cannot win, and is slow to compile"
    assert not [each for each in report.skipped if each.subject == "trial"]
