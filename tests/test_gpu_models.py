"""What only shows on a GPU: CUDA's autocast, backward on another thread, and CUDA graphs."""

import pytest
import torch
from custom_models import INPUT, Net, assert_close
from support import ScaledQuery, error
from tiny_models import MODELS, run

import attnsel

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("backend", ["flash", "cudnn", "efficient"])
def test_checkpointed_training_with_a_padded_batch_under_autocast(backend, compiled):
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
    assert attnsel.report(model).calls == {backend: 4}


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
