"""Pretrained models, which are downloaded from Hugging Face on first use."""

import collections
import functools
import re

import pytest
import torch
from support import DEVICE, ROOT, error, math_attention, run_python

import attnsel
from benchmarks.errors import hard_inputs
from benchmarks.errors.extreme_layers import head_errors


def test_dinov2_features_of_a_photograph_under_int8(plain_int8):
    pytest.importorskip("triton")
    from skimage import data
    from transformers import AutoModel

    side = 448 if DEVICE == "cuda" else 154
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255
    photo = torch.nn.functional.interpolate(photo, side, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = ((photo - mean) / deviation).to(DEVICE)
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(DEVICE, torch.float32)
    with torch.no_grad():
        expected = model(pixels).last_hidden_state
        attnsel.set_backend(model.half(), "int8")
        difference = error(model(pixels.half()).last_hidden_state, expected)
    print(f"relative error {difference:.4f}")
    assert attnsel.report(model).calls == {"int8": 12}
    assert difference < 0.02


def test_every_head_of_real_models_is_within_the_budget_and_only_bad_ones_are_redone(plain_int8):
    pytest.importorskip("triton")
    from transformers import AutoModel, AutoTokenizer

    gpt2, text = AutoModel.from_pretrained("openai-community/gpt2"), (ROOT / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")(text, return_tensors="pt")
    models = hard_inputs.pretrained(side=448 if DEVICE == "cuda" else 224)
    models["gpt2"] = hard_inputs.captured(gpt2, lambda: gpt2(tokens.input_ids))
    redone = collections.Counter()
    for name, tensors in ((name, each) for name, calls in models.items() for each in calls):
        tensors = [x.to(DEVICE) for x in tensors]
        expected, attend = math_attention(*tensors), functools.partial(attnsel.attention, *tensors)
        raw = attend(backend="int8_fp8", max_error=1e9)
        for budget in (0.05, 0.02):
            out = attend(backend="int8_fp8", max_error=budget)
            is_redone = (raw != out).any(3).all(2)
            assert head_errors(out, expected).max() < 1.4 * budget
            assert budget < 0.05 or (head_errors(raw, expected)[is_redone] > 0.03).all()
            redone[name, budget] += int(is_redone.sum())
    assert redone["dinov2-small", 0.05] == 0 < redone["dinov2-small", 0.02]


def test_the_example_samples_the_same_images_on_two_backends(tmp_path):
    from skimage.io import imread

    images = []
    for backend, ran in [("auto", "sdpa"), ("flash,math", "math")]:
        path = tmp_path / f"{ran}.png"
        options = ["--backend", backend, "--images", 1, "--steps", 4, "--output", path]
        result = run_python(ROOT / "examples" / "sample.py", *options)
        assert result.returncode == 0, result.stderr
        assert any(
            line.split()[:3] == ["unet.mid_block.attentions.0", ran, "4"]
            for line in result.stdout.splitlines()
        )
        images.append(torch.from_numpy(imread(path)).float())
    assert images[0].std() > 10
    assert (images[0] - images[1]).abs().max() <= 2


def test_the_8_bit_example_lowers_the_loss():
    options = ["--side", 224 if DEVICE == "cuda" else 56, "--steps", 3]
    result = run_python(ROOT / "examples" / "train_int8.py", *options, TRITON_INTERPRET="0")
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", result.stdout)]
    assert len(losses) == 3 and losses[2] < losses[0], result.stderr


def test_the_lora_example_lowers_the_loss(tmp_path):
    options = ["--steps", 6, "--batch", 2, "--output", tmp_path]
    result = run_python(ROOT / "examples" / "train_lora.py", *options)
    assert result.returncode == 0, result.stderr
    before, after = map(
        float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups()
    )
    assert after < before
    assert (tmp_path / "adapter_model.safetensors").exists()
