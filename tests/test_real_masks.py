"""The masks that real models build, on a backend that takes none."""

import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from custom_models import Layer
from support import DEVICE, error, math_attention, random_qkv

import attnsel


def skyreels():
    """Causal by chunks of two frames."""
    model = diffusers.SkyReelsV2Transformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, text_dim=8,
        freq_dim=16, ffn_dim=8, num_layers=1, rope_max_seq_len=16, num_frame_per_block=2,
    )  # fmt: skip
    return model, (torch.randn(1, 4, 6, 4, 4), torch.ones(1), torch.randn(1, 5, 8)), {}


def qwen_image_21():
    """Text, a reference image, more text with padding, and the image that is made."""
    model = diffusers.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=1, attention_head_dim=16, num_attention_heads=2,
        context_in_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    slots = torch.arange(64).expand(2, -1)
    is_image = ((slots >= 20) & (slots < 24)) | (slots >= 60)
    tensors = (torch.randn(2, 32, 4), torch.randn(2, 60, 8), torch.rand(2))
    is_text = slots[:, :60] < torch.tensor([[60], [45]])
    return model, (*tensors, [[(1, 4, 4)] * 2] * 2, is_image, is_text), {}


def language_model(name, **settings):
    config = transformers.AutoConfig.for_model(
        name, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, vocab_size=9, initializer_range=0.5, use_cache=False, **settings,
    )  # fmt: skip
    return transformers.AutoModel.from_config(config), (torch.randint(9, (1, 48)),)


def packed_llama():
    return *language_model("llama"), {"position_ids": torch.arange(48)[None] % 20}


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (skyreels, "3 blocks, 67% visible"),
        (qwen_image_21, "3 blocks, 73% visible"),
        (packed_llama, "3 blocks, 20% visible"),
    ],
)
@torch.no_grad()
def test_a_models_own_mask(build, found):
    plain, arguments, keywords = build()
    limits = attnsel.Limits(dense_mask=False)
    attnsel.register_backend("mine", F.scaled_dot_product_attention, limits=limits)
    model = copy.deepcopy(plain.eval())
    attnsel.set_backend(model, "mine")
    expected, actual = (each(*arguments, **keywords)[0] for each in (plain, model))
    assert error(actual, expected.double()) < 1e-5
    assert f"Mask: {found}" in str(attnsel.report(model))


@torch.no_grad()
def test_a_sliding_window_of_transformers_runs_on_visible_tiles(plain_int8):
    pytest.importorskip("triton")
    plain, (tokens,) = language_model("mistral", sliding_window=16)
    model, tokens = copy.deepcopy(plain.to(DEVICE, torch.float16)), tokens.to(DEVICE)
    attnsel.set_backend(model, "int8")
    assert error(model(tokens)[0], plain(tokens)[0].double()) < 0.05
    assert "28% visible" in str(attnsel.report(model))


@pytest.mark.parametrize("strength", [0.0, 0.4])
def test_ltx_guides_as_comfyui_splits_them(strength, plain_int8):
    """The video's queries get a bias on the guides' keys. The guides' own get one for each row."""
    pytest.importorskip("triton")
    query, key, value = random_qkv(1, 2, 200, 200)
    weight = query.new_tensor(strength).log().clamp_min(torch.finfo(query.dtype).min)
    is_guide = torch.arange(200, device=query.device).view(1, 1, 1, -1) >= 160
    of_guides = (~is_guide * weight).repeat(1, 1, 40, 1)
    layer = Layer()
    attnsel.set_backend(layer, ["int8_full", "sdpa"])
    for rows, mask in zip(query.split(160, 2), (is_guide * weight, of_guides), strict=True):
        assert error(layer(rows, key, value, mask), math_attention(rows, key, value, mask)) < 0.03
    assert attnsel.report(layer).calls == (
        {"int8_full": 1, "sdpa": 1} if strength else {"int8_full": 2}
    )
