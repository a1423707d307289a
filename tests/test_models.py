"""set_backend on diffusers models old and new, on pipelines, and on transformers models."""

import diffusers
import pytest
import torch
import transformers
from diffusers.models import attention_dispatch, attention_processor
from support import ScaledQuery, error
from tiny_models import MODELS, TEXT_DIM, run
from torch.utils.checkpoint import checkpoint

import attnsel

pytestmark = [
    pytest.mark.usefixtures("marked_backends"),
    pytest.mark.filterwarnings("error:attnsel"),
]
# These send masks that are more than key padding.
DENSE = {"t5_encoder"}


def expected_under_x2(model, inputs):
    with ScaledQuery(2) as mode:
        return run(model, inputs), mode.calls


def assert_routed(model, inputs, expected, calls):
    assert calls > 0
    assert error(run(model, inputs), expected) < 1e-5
    assert attnsel.report(model).calls == {"x2": calls}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_attention_call_is_reached(name):
    model, inputs = MODELS[name]()
    plain, expected = run(model, inputs), expected_under_x2(model, inputs)
    assert error(expected[0], plain) > 1e-4
    classes = [type(module) for module in model.modules()]
    attnsel.set_backend(model, "x2")
    assert_routed(model, inputs, *expected)
    # diffusers' caches and loaders look blocks and models up by their exact class.
    changed = {
        old for old, new in zip(classes, model.modules(), strict=True) if type(new) is not old
    }
    assert all(kind.__name__.endswith("Attention") for kind in changed)
    attnsel.reset_backend(model)
    assert torch.equal(run(model, inputs), plain)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_flash_runs_padded_batches_and_refuses_other_masks(name):
    model, inputs = MODELS[name](dtype=torch.bfloat16)
    plain = run(model, inputs)
    attnsel.set_backend(model, "flash")
    if name in DENSE:
        with pytest.raises(attnsel.UnsupportedError, match="more than key padding"):
            run(model, inputs)
    else:
        assert error(run(model, inputs), plain) < 0.02
        assert set(attnsel.report(model).calls) == {"flash"}


@pytest.mark.parametrize(
    "name", ["unet_masked", "qwen_image", "ernie_image", "ltx", "sana", "chroma"]
)
@torch.no_grad()
def test_a_promise_of_no_mask_drops_an_idle_one_and_never_ignores_a_real_one(name):
    model, inputs = MODELS[name](pad=False, dtype=torch.bfloat16)
    plain = run(model, inputs)
    attnsel.set_backend(model, "flash", mask=False)
    assert error(run(model, inputs), plain) < 0.02
    with pytest.raises(attnsel.UnsupportedError, match="mask=False was declared"):
        run(model, MODELS[name](pad=True, dtype=torch.bfloat16)[1])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["unet", "wan", "sd3"])
def test_gradient_checkpointing(name, reentrant):
    def gradients():
        model.zero_grad()
        output().square().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    model, inputs = MODELS[name]()
    output = lambda: expected_under_x2(model, inputs)[0]  # noqa: E731
    expected = gradients()
    attnsel.set_backend(model, "x2")
    model.enable_gradient_checkpointing(
        lambda module, *args: checkpoint(module.__call__, *args, use_reentrant=reentrant)
    )
    output = lambda: run(model, inputs)  # noqa: E731
    assert error(gradients(), expected) < 1e-4


@pytest.mark.parametrize("name", ["unet", "wan", "llama"])
def test_a_librarys_own_checkpoints_reuse_kept_outputs(name):
    def gradients(where):
        attnsel.set_backend(model, "sdpa", keep_outputs=where)
        model.zero_grad()
        run(model, inputs).square().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    if name == "llama":
        sizes = dict(hidden_size=32, intermediate_size=8, num_attention_heads=2, vocab_size=9)
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False)
        model, inputs = transformers.LlamaModel(config), {"input_ids": torch.arange(9)[None]}
        model.gradient_checkpointing_enable()
    else:
        model, inputs = MODELS[name]()
        model.enable_gradient_checkpointing()
    assert torch.equal(gradients(False), gradients("host"))
    assert attnsel.report(model).reused and "Recomputed" not in str(attnsel.report(model))


@torch.no_grad()
def test_compiled_repeated_blocks():
    model, inputs = MODELS["flux"]()
    expected = expected_under_x2(model, inputs)
    attnsel.set_backend(model, "x2")
    model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    assert_routed(model, inputs, *expected)


@pytest.mark.parametrize(
    "make_processor",
    [
        attention_processor.AttnProcessor,
        attention_processor.XFormersAttnProcessor,
        lambda: attention_processor.SlicedAttnProcessor(1),
    ],
)
@torch.no_grad()
def test_old_processors_are_switched_over_and_back(make_processor):
    model, inputs = MODELS["unet_masked"]()
    expected, processor = expected_under_x2(model, inputs), make_processor()
    model.set_attn_processor(processor)
    with attnsel.use_backend(model, "x2"):
        assert_routed(model, inputs, *expected)
    assert all(each is processor for each in model.attn_processors.values())


def test_an_old_processor_that_sdpa_would_change_is_reported_instead():
    layer = attention_processor.Attention(16, heads=2, dim_head=8, scale_qk=False)
    hidden = torch.randn(1, 5, 16)
    expected = layer(hidden)
    attnsel.set_backend(layer, "x2")
    with pytest.warns(UserWarning, match="without calling"):
        assert torch.equal(layer(hidden), expected)


@pytest.mark.parametrize("everywhere", [False, True], ids=["on-the-model", "process-wide"])
@torch.no_grad()
def test_a_diffusers_backend_is_switched_over_and_back(everywhere, monkeypatch):
    model, inputs = MODELS["flux"]()
    expected, flash = (
        expected_under_x2(model, inputs),
        attention_dispatch.AttentionBackendName.FLASH,
    )
    processors = list(model.attn_processors.values())
    if everywhere:
        monkeypatch.setattr(attention_dispatch._AttentionBackendRegistry, "_active_backend", flash)
    for processor in processors:
        processor._attention_backend = None if everywhere else flash
    attnsel.set_backend(model, "x2")
    assert_routed(model, inputs, *expected)
    attnsel.reset_backend(model)
    assert list(model.attn_processors.values()) == processors


@torch.no_grad()
def test_processors_replaced_afterwards_stay_routed():
    model, inputs = MODELS["unet"]()
    expected = expected_under_x2(model, inputs)
    attnsel.set_backend(model, "x2")
    model.fuse_qkv_projections()
    assert_routed(model, inputs, *expected)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_transformers_with_grouped_heads(implementation):
    def llama(implementation):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
        config = transformers.LlamaConfig(**sizes, **heads, attn_implementation=implementation)
        return transformers.LlamaModel(config)

    inputs, model = {"input_ids": torch.arange(9)[None], "use_cache": False}, llama(implementation)
    attnsel.set_backend(model, "x2")
    assert_routed(model, inputs, *expected_under_x2(llama("sdpa"), inputs))
    attnsel.reset_backend(model)
    assert model.config._attn_implementation == implementation


@pytest.fixture
def pipeline():
    sizes = {"hidden_size": TEXT_DIM, "intermediate_size": 8, "num_hidden_layers": 1}
    text_encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(**sizes, num_attention_heads=2)
    )
    return diffusers.StableDiffusionPipeline(
        vae=MODELS["vae"]()[0],
        text_encoder=text_encoder,
        tokenizer=None,
        unet=MODELS["unet"]()[0],
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def components_that_ran(pipeline):
    prompt = pipeline.text_encoder(torch.arange(7)[None])[0]
    pipeline(prompt_embeds=prompt, guidance_scale=1, num_inference_steps=1, height=8, width=8)
    layers = attnsel.report(pipeline).layers
    return {name.split(".")[0] for name, calls in layers.items() if calls}


def test_on_a_pipeline_a_name_goes_to_the_denoiser_and_auto_to_everything(pipeline):
    attnsel.set_backend(pipeline, "math")
    with attnsel.use_backend(pipeline, "auto"):
        assert components_that_ran(pipeline) == {"unet", "vae", "text_encoder"}
    assert components_that_ran(pipeline) == {"unet"}
    attnsel.reset_backend(pipeline)
    assert components_that_ran(pipeline) == set()


def test_naming_a_pipelines_backend_keeps_what_was_set_on_its_vae(pipeline):
    attnsel.set_backend(pipeline.vae, "fp32")
    attnsel.set_backend(pipeline, "math")
    components_that_ran(pipeline)
    assert set(attnsel.report(pipeline).calls) == {"math", "fp32"}


def test_a_rule_reaches_a_component_that_the_backend_is_not_meant_for(pipeline):
    attnsel.set_backend(pipeline, "math", rules={"vae.*": "fp32", "down_blocks.*.attn2": "sdpa"})
    assert components_that_ran(pipeline) == {"unet", "vae"}
    assert set(attnsel.report(pipeline).calls) == {"math", "fp32", "sdpa"}
