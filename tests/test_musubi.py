"""musubi-tuner's own Z-Image and Flux2 at a tiny size, with its LoRA, compile and swap options.

They run when ATTNSEL_TEST_MUSUBI names the `src` folder of a checkout.
"""

import argparse
import importlib
import os

import pytest
import torch
from support import DEVICE, error

import attnsel

SOURCE = os.environ.get("ATTNSEL_TEST_MUSUBI")
pytestmark = [
    pytest.mark.skipif(not SOURCE, reason="ATTNSEL_TEST_MUSUBI names no checkout"),
    pytest.mark.filterwarnings("error:attnsel"),
]


def musubi(name):
    return importlib.import_module(f"musubi_tuner.{name}")


def assert_same_class(device, leaving, arriving):
    assert type(leaving) is type(arriving)


def z_image():
    model = musubi("zimage.zimage_model").ZImageTransformer2DModel(
        in_channels=4, dim=64, n_layers=4, n_refiner_layers=1, n_heads=2, n_kv_heads=2,
        cap_feat_dim=16, axes_dims=[8, 12, 12], axes_lens=[64, 16, 16],
    )  # fmt: skip
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    captions = torch.arange(9) < torch.tensor([[9], [4]])
    inputs = (torch.randn(2, 4, 1, 8, 8), torch.rand(2), torch.randn(2, 9, 16), captions)
    return model, inputs, [model.noise_refiner, model.context_refiner, model.layers], "lora_zimage"


def flux_2():
    models = musubi("flux_2.flux2_models")
    sizes = models.Flux2Params(8, 16, 64, 2, 3, 4, [8] * 4, use_guidance_embed=False)
    model = models.Flux2(sizes, "torch")
    image_ids, text_ids = (torch.randint(8, (2, length, 4)) for length in (16, 9))
    inputs = (
        torch.randn(2, 16, 8),
        image_ids,
        torch.rand(2),
        torch.randn(2, 9, 16),
        text_ids,
        None,
    )
    return model, inputs, [model.double_blocks, model.single_blocks], "lora_flux_2"


def trained(build, backend, compiler=None, checkpoints=False, swap=False):
    """The LoRA's gradients in its second step, and the report."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, inputs, blocks, lora = build()
    inputs = [x if x is None else x.to(DEVICE) for x in inputs]
    network = musubi(f"networks.{lora}").create_arch_network(1.0, 2, 2, None, [], model)
    network.apply_to([], model, apply_text_encoder=False, apply_unet=True)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    network.to(DEVICE)
    model.requires_grad_(False).to(DEVICE)
    if backend:
        declared = {"autocast": torch.bfloat16, "training": True}
        attnsel.set_backend(model, backend, **declared, keep_outputs="host")
    if checkpoints:
        model.enable_gradient_checkpointing()
    if swap:
        config = musubi("modules.custom_offloading_utils").BlockSwapConfig
        model.enable_block_swap(2, config(torch.device(DEVICE), supports_backward=True))
        model.prepare_block_swap_before_forward()
    if compiler:
        options = argparse.Namespace(
            compile_backend=compiler, compile_mode=None, compile_dynamic=None,
            compile_fullgraph=False, compile_cache_size_limit=32,
        )  # fmt: skip
        musubi("utils.model_utils").compile_transformer(options, model, blocks, disable_linear=swap)
    for _ in range(2):
        network.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(inputs[0].clone().requires_grad_(), *inputs[1:])
        output.float().square().sum().backward()
    gradients = [p.grad.flatten() for p in network.parameters() if p.grad is not None]
    return torch.cat(gradients), attnsel.report(model)


@pytest.mark.parametrize("backend", ["auto", "flash"])
@pytest.mark.parametrize(
    "options",
    [
        {"checkpoints": True, "swap": True},
        {"compiler": "aot_eager"},
        {"compiler": "aot_eager", "checkpoints": True},
        {"compiler": "aot_eager", "checkpoints": True, "swap": True},
        {"compiler": "inductor", "checkpoints": True, "swap": True},
    ],
    ids=lambda options: "-".join(map(str, [options.get("compiler", "eager"), *options])),
)
@pytest.mark.parametrize("build", [z_image, flux_2])
def test_a_lora_step(build, options, backend, monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    if DEVICE == "cpu":  # its block swap asks for CUDA, and from CPU to CPU overwrites weights
        offloading = musubi("modules.custom_offloading_utils")
        monkeypatch.setattr(offloading, "swap_weight_devices_no_cuda", assert_same_class)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    actual, report = trained(build, backend, **options)
    assert error(actual, trained(build, None)[0]) < 0.03
    assert all(sum(calls.values()) >= 2 for calls in report.layers.values()) and report.layers
    assert bool(report.reused) == ("checkpoints" in options)
    assert "not routed" not in str(report)
