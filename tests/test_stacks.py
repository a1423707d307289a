"""What trainers combine: adapters, FP8 weights, offloading, autocast, checkpoints and compiling."""

import copy
import itertools

import accelerate.hooks
import custom_models as models
import diffusers
import peft
import pytest
import torch
from custom_models import INPUT, Net, assert_close, step, step_with_scaled_query
from diffusers.hooks import HookRegistry, apply_group_offloading
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models import attention_processor
from support import ScaledQuery, error
from tiny_models import MODELS, TEXT_DIM, run
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import checkpoint

import attnsel

pytestmark = [
    pytest.mark.usefixtures("marked_backends"),
    pytest.mark.filterwarnings("error:attnsel"),
]
PROJECTIONS = ["to_q", "to_k", "to_v"]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=PROJECTIONS, init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=PROJECTIONS, use_dora=True),
    "oft": lambda: peft.OFTConfig(r=2, oft_block_size=0, target_modules=PROJECTIONS),
}


def add_adapter(model, kind):
    torch.manual_seed(1)
    peft.inject_adapter_in_model(ADAPTERS[kind](), model)
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data


def trained(model, inputs, autocast=None):
    model.zero_grad()
    with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
        output = run(model, inputs)
    output.float().square().sum().backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("first", ["adapter", "backend"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_float32_adapters_train_on_flash_under_autocast(kind, first, dtype):
    (plain, inputs), (model, _) = (MODELS["qwen_image"](dtype=dtype) for _ in range(2))
    add_adapter(plain, kind)
    actions = [lambda: add_adapter(model, kind), lambda: attnsel.set_backend(model, "flash")]
    for action in actions[:: 1 if first == "adapter" else -1]:
        action()
    model.enable_gradient_checkpointing()
    assert max(map(error, trained(model, inputs, dtype), trained(plain, inputs, dtype))) < 0.03
    assert set(attnsel.report(model).calls) == {"flash"}


# diffusers' own FP8 storage fails in compiled, checkpointed blocks, with attnsel or without.
@pytest.mark.parametrize("extra", ["fp8", "compiled"])
@pytest.mark.parametrize("backend", ["flash", "auto"])
def test_a_padded_chroma_with_lora_autocast_and_checkpoints(backend, extra, every_call_large):
    def build():
        model, inputs = MODELS["chroma"](dtype=torch.bfloat16)
        if extra == "fp8":
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
        add_adapter(model, "lora")
        model.enable_gradient_checkpointing()
        return model, inputs

    expected = trained(*build(), torch.bfloat16)
    model, inputs = build()
    attnsel.set_backend(model, backend, mask="padding", training=True, on_nonfinite="raise")
    if extra == "compiled":
        torch._dynamo.reset()
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert max(map(error, trained(model, inputs, torch.bfloat16), expected)) < 0.04


@pytest.mark.parametrize("reentrant", [True, False])
def test_compiled_blocks_inside_either_kind_of_checkpoint_with_inductor(reentrant):
    model = Net()
    model.reentrant = reentrant
    for block in model.blocks:
        block.compile(fullgraph=True)
    attnsel.set_backend(model, "x2")
    assert_close(step(model), step_with_scaled_query(Net()))


@pytest.mark.parametrize("backend", ["flash", "auto"])
def test_a_selective_checkpoint(backend, every_call_large):
    def saving_products():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    mask = (torch.arange(6) % torch.tensor([[3], [4]]) > 0)[:, None, None]
    model, plain = (Net(models.Masked, mask=mask).bfloat16() for _ in range(2))
    attnsel.set_backend(model, backend)
    x = INPUT.bfloat16()
    output = checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=saving_products)
    assert_close(
        models.gradients(model, output.sum()), models.gradients(plain, plain(x).sum()), 0.1
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_float32_island_inside_autocast_stays_float32(compiled):
    class Island(models.Direct):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    model = Net(Island)
    model.blocks[0].attn = models.Direct()
    if compiled:
        model.compile(backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        attnsel.set_backend(model, "flash,math")
        model(INPUT)
        assert list(attnsel.report(model).layers.values()) == [{"flash": 1}, {"math": 1}]
        attnsel.set_backend(model, "flash")
        with pytest.raises(attnsel.UnsupportedError, match="float32 and autocast is off"):
            model(INPUT)


def test_twenty_blocks_compile_as_often_as_without_attnsel_whatever_the_switches():
    def compiles(routed):
        torch._dynamo.reset()
        model, counter = Net(depth=20), CompileCounterWithBackend("aot_eager")
        if routed:
            attnsel.set_backend(model, "x2")
        for block in model.blocks:
            block.compile(backend=counter, fullgraph=True)
        for _ in range(3):
            step(model)
            with torch.no_grad(), attnsel.use_backend(model, "x3") if routed else torch.no_grad():
                model(INPUT)
        return counter.frame_count

    assert compiles(routed=True) == compiles(routed=False)


def test_sampling_on_a_backend_compiles_once_when_training_has_none():
    model, counter, counts = Net(), CompileCounterWithBackend("aot_eager"), []
    model.compile(backend=counter, fullgraph=True)
    for factor in (2, 3, 2):
        assert_close(step(model), step(Net()))
        with torch.no_grad(), ScaledQuery(factor):
            expected = Net()(INPUT)
        with torch.no_grad(), attnsel.use_backend(model, f"x{factor}"):
            assert_close(model(INPUT), expected)
        counts.append(counter.frame_count)
    assert counts == [2, 2, 2]


def accelerate_offload(model):
    accelerate.cpu_offload(model, torch.device("cpu"))
    return lambda: accelerate.hooks.remove_hook_from_submodules(model)


def group_offload(model):
    apply_group_offloading(model, "cpu", offload_type="block_level", num_blocks_per_group=1)
    return lambda: HookRegistry.check_if_exists_or_initialize(model).remove_hook("group_offloading")


def block_swap(model):
    """As kohya's scripts do it: forward is wrapped on the instance, and weights are exchanged."""
    layers = [each for each in model.modules() if hasattr(each, "processor")]
    originals = [layer.forward for layer in layers]

    def swapping(layer, original):
        def forward(*args, **kwargs):
            for parameter in layer.parameters():
                parameter.data = parameter.data.clone()
            return original(*args, **kwargs)

        return forward

    for layer, original in zip(layers, originals, strict=True):
        layer.forward = swapping(layer, original)
    return lambda: [setattr(x, "forward", f) for x, f in zip(layers, originals, strict=True)]


@pytest.mark.parametrize("offload", [accelerate_offload, group_offload, block_swap])
@torch.no_grad()
def test_offloading_and_the_backend_come_and_go_in_any_order(offload):
    template, inputs = MODELS["flux"]()
    plain = run(template, inputs)
    with ScaledQuery(2):
        marked = run(template, inputs)
    for order in set(itertools.permutations(["offload", "offload", "backend", "backend"])):
        model, undo = copy.deepcopy(template), {}
        for action in order:
            if action in undo:
                undo.pop(action)()
            elif action == "offload":
                undo[action] = offload(model)
            else:
                attnsel.set_backend(model, "x2")
                undo[action] = lambda model=model: attnsel.reset_backend(model)
            assert error(run(model, inputs), marked if "backend" in undo else plain) < 1e-5, order


@torch.no_grad()
def test_an_ip_adapter_added_afterwards_is_routed():
    def with_adapter(model):
        torch.manual_seed(2)
        processors = {
            name: attention_processor.IPAdapterAttnProcessor2_0(
                model.get_submodule(name.removesuffix(".processor")).inner_dim, TEXT_DIM
            )
            if "attn2" in name
            else attention_processor.AttnProcessor2_0()
            for name in model.attn_processors
        }
        model.set_attn_processor(processors)
        return model

    (plain, inputs), (model, _) = MODELS["unet"](), MODELS["unet"]()
    text = inputs["encoder_hidden_states"]
    inputs["encoder_hidden_states"] = (text, [text[:, None, :4]])
    attnsel.set_backend(model, "x2")
    with ScaledQuery(2) as mode:
        expected = run(with_adapter(plain), inputs)
    assert error(run(with_adapter(model), inputs), expected) < 1e-5
    assert attnsel.report(model).calls == {"x2": mode.calls}


@torch.no_grad()
def test_an_old_processor_set_afterwards_is_never_silent():
    model, inputs = MODELS["unet"]()
    attnsel.set_backend(model, "auto")
    run(model, inputs)
    model.set_attn_processor(attention_processor.AttnProcessor())
    with pytest.warns(UserWarning, match="without calling"):
        run(model, inputs)
    assert "not routed" in str(attnsel.report(model))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@torch.no_grad()
def test_diffusers_skip_of_the_scores_wins(compiled):
    model = Net()
    hook = AttentionProcessorSkipHook(None, skip_attention_scores=True)
    HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn).register_hook(hook, "skip")
    with ScaledQuery(2):
        expected = model(INPUT)
    attnsel.set_backend(model, "x2")
    if compiled:
        model.compile(backend="aot_eager")
    assert_close(model(INPUT), expected)
    assert attnsel.report(model).calls == {"x2": 1}


def test_save_pretrained_writes_the_same_files(tmp_path):
    model, _ = MODELS["flux"]()
    model.save_pretrained(tmp_path / "plain")
    attnsel.set_backend(model, "x2", on_nonfinite="retry")
    model.save_pretrained(tmp_path / "routed")
    files = [
        {p.name: p.read_bytes() for p in (tmp_path / x).iterdir()} for x in ("plain", "routed")
    ]
    assert files[0] == files[1]
    assert attnsel.report(diffusers.AutoModel.from_pretrained(f"{tmp_path}/routed")).layers == {}
