"""Switching a library over to SDPA never changes its result."""

import copy
import pickle

import pytest
import torch
import transformers
from custom_models import Direct, assert_close
from diffusers.models import attention_processor as processors
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

import attnsel

SIZES = dict(
    hidden_size=32, intermediate_size=8, num_hidden_layers=2, num_attention_heads=4, vocab_size=9
)
TOKENS = torch.arange(18).view(2, 9) % 9
PADDED = torch.arange(9) < torch.tensor([[9], [5]])


def eager(name, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, initializer_range=0.5, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


def routed(model, backend="math"):
    model = copy.deepcopy(model)
    attnsel.set_backend(model, backend)
    return model


@pytest.mark.filterwarnings("error:attnsel")
@pytest.mark.parametrize("mask", [None, PADDED], ids=["unpadded", "padded"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "bert", "stablelm", "clip_text_model"])
def test_an_eager_model_is_routed_on_the_masks_that_it_always_built(name, mask):
    plain = eager(name, num_key_value_heads=2, pad_token_id=0, bos_token_id=0, eos_token_id=2)
    model = routed(plain)
    assert_close(model(TOKENS, attention_mask=mask)[0], plain(TOKENS, attention_mask=mask)[0])
    assert attnsel.report(model).calls == {"math": 2}
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_padded_causal_text_encoder_runs_on_a_kernel_without_masks(implementation, side):
    plain = eager("qwen2", num_key_value_heads=2)
    plain.set_attn_implementation(implementation)
    tokens, mask = TOKENS.repeat(1, 4), torch.arange(36) < torch.tensor([[36], [21]])
    mask = mask.flip(1) if side == "left" else mask
    limits, sdpa = attnsel.Limits(dense_mask=False), nn.functional.scaled_dot_product_attention
    attnsel.register_backend("plain", sdpa, limits=limits)
    # An eager mask hides a whole row with finfo.min, which makes it attend to every key.
    is_blocks = (implementation, side) != ("eager", "left")
    model = routed(plain, "plain,math")
    assert_close(*(each(tokens, attention_mask=mask)[0][mask] for each in (model, plain)))
    assert attnsel.report(model).calls == {"plain" if is_blocks else "math": 2}


def test_an_eager_layer_without_a_mask_does_not_become_causal():
    plain, x = eager("llama", num_key_value_heads=2), torch.randn(1, 9, 32)
    positions = plain.rotary_emb(x, TOKENS[:1])
    assert_close(*(m.layers[0].self_attn(x, positions, None)[0] for m in (routed(plain), plain)))


@pytest.mark.filterwarnings("ignore:attnsel")
def test_a_soft_cap_and_attention_weights_stay_with_the_eager_function():
    plain = eager("gemma2", num_key_value_heads=2, head_dim=8, attn_logit_softcapping=0.5)
    assert_close(routed(plain)(TOKENS)[0], plain(TOKENS)[0])
    plain = eager("llama", num_key_value_heads=2)
    assert_close(*(m(TOKENS, output_attentions=True).attentions for m in (routed(plain), plain)))


def test_a_patched_eager_function_is_not_replaced(monkeypatch):
    def halved(*args, original=modeling_llama.eager_attention_forward, **options):
        return original(*args, **options)[0] / 2, None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", halved)
    plain = eager("llama", num_key_value_heads=2)
    with pytest.warns(UserWarning, match="without calling"):
        assert_close(routed(plain)(TOKENS)[0], plain(TOKENS)[0])


def test_a_decoder_whose_attention_class_is_fixed_stays_causal():
    class Decoder(transformers.PreTrainedModel):
        _supports_sdpa = True

        def forward(self, x):
            mask = create_causal_mask(self.config, x, None, None)
            return (x @ x.mT + (0 if mask is None else mask[:, 0])).softmax(-1) @ x

    decoder, x = (
        Decoder(transformers.LlamaConfig(attn_implementation="eager")),
        torch.randn(1, 6, 4),
    )
    expected = decoder(x)
    attnsel.set_backend(nn.ModuleList([decoder, Direct()]))
    assert_close(decoder(x), expected)


def test_a_model_on_flex_attention_is_switched_over_and_back():
    model, plain = (eager("llama", num_key_value_heads=2) for _ in range(2))
    model.config._attn_implementation = "flex_attention"
    with attnsel.use_backend(model, "math"):
        assert_close(model(TOKENS)[0], plain(TOKENS)[0])
        assert attnsel.report(model).calls == {"math": 2}
    assert model.config._attn_implementation == "flex_attention"


def test_copies_pickles_and_compiled_code_of_an_eager_model():
    plain = eager("llama", num_key_value_heads=2)
    model, expected = routed(plain), plain(TOKENS)[0]
    clone, stored = copy.deepcopy(model), pickle.dumps(model)
    assert b"attnsel" not in stored
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for each in (clone, pickle.loads(stored), compiled):
        assert_close(each(TOKENS, use_cache=False)[0], expected)
    assert attnsel.report(model).calls == attnsel.report(clone).calls == {"math": 2}
    attnsel.reset_backend(clone)
    assert clone.layers[0].self_attn.config is clone.config


def double_the_scale(layer):
    layer.scale *= 2


def edit_the_weights(layer):
    layer.get_attention_scores = lambda *x: type(layer).get_attention_scores(layer, *x).flip(2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [double_the_scale, edit_the_weights])
@pytest.mark.parametrize(
    "processor", [processors.AttnProcessor(), processors.SlicedAttnProcessor(1)]
)
def test_an_old_processor_keeps_what_its_sdpa_twin_would_ignore(processor, change, when):
    plain, x = (
        processors.Attention(32, heads=2, dim_head=16, processor=processor),
        torch.randn(2, 9, 32),
    )
    layer = copy.deepcopy(plain) if when == "before" else routed(plain)
    change(plain), change(layer)
    attnsel.set_backend(layer, "math") if when == "before" else None
    with pytest.warns(UserWarning, match="without calling"):
        assert_close(layer(x), plain(x))


def test_the_joint_xformers_processor_gets_its_layer_back_for_a_mask(monkeypatch):
    def attention(query, key, value, attn_bias, scale, **_):
        return (query @ key.mT * scale + (0 if attn_bias is None else attn_bias)).softmax(
            -1
        ) @ value

    fake = type("xformers", (), {"ops": type("ops", (), {"memory_efficient_attention": attention})})
    monkeypatch.setattr(processors, "xformers", fake)
    plain = processors.Attention(
        32, heads=2, dim_head=16, processor=processors.XFormersJointAttnProcessor()
    )
    layer, x, mask = routed(plain), torch.randn(1, 9, 32), torch.randn(2, 9, 9)
    assert_close(layer(x), plain(x))
    assert attnsel.report(layer).calls == {"math": 1}
    with pytest.warns(UserWarning, match="without calling"):
        assert_close(layer(x, attention_mask=mask), plain(x, attention_mask=mask))
