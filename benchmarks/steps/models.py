"""Diffusion models at full width, with random bfloat16 weights, and the inputs of one step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import diffusers
import torch

Built = tuple[Any, dict[str, Any]]


def text_mask(*lengths: int, padded_to: int) -> torch.Tensor:
    return torch.arange(padded_to) < torch.tensor(lengths)[:, None]


def _positions(side: int, text: int) -> dict[str, torch.Tensor]:
    grid = torch.cartesian_prod(torch.zeros(1).long(), torch.arange(side), torch.arange(side))
    return {"img_ids": grid.float(), "txt_ids": torch.zeros(text, 3).float()}


def sdxl() -> Built:
    """1024 x 1024, with guidance."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return model, {
        "sample": torch.randn(2, 4, 128, 128),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 1280), "time_ids": torch.ones(2, 6)},
    }


def _pack_gradient(module: Any, inputs: Any, output: torch.Tensor) -> None:
    if output.requires_grad:
        output.register_hook(torch.Tensor.contiguous)


def flux() -> Built:
    """1024 x 1024."""
    model = diffusers.FluxTransformer2DModel()
    # Without this, plain torch meets cuDNN's known fault with two layouts of gradient, and crashes.
    for block in model.single_transformer_blocks:
        block.attn.register_forward_hook(_pack_gradient)
    return model, {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        **_positions(64, 512),
    }


def qwen_image() -> Built:
    """1024 x 1024, with captions of 300 and 20 tokens in one batch."""
    return diffusers.QwenImageTransformer2DModel(), {
        "hidden_states": torch.randn(2, 4096, 64),
        "encoder_hidden_states": torch.randn(2, 300, 3584),
        "encoder_hidden_states_mask": text_mask(300, 20, padded_to=300),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, 64, 64)]] * 2,
    }


def hunyuan_video() -> Built:
    """480p, 81 frames, a caption of 56 tokens padded to 256, and a quarter of the blocks."""
    return diffusers.HunyuanVideoTransformer3DModel(num_layers=5, num_single_layers=10), {
        "hidden_states": torch.randn(1, 16, 21, 60, 104),
        "encoder_hidden_states": torch.randn(1, 256, 4096),
        "encoder_attention_mask": text_mask(56, padded_to=256),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([500.0]),
        "guidance": torch.tensor([6000.0]),
    }


def _wan(height: int, width: int, **sizes: int) -> Built:
    model = diffusers.WanTransformer3DModel(**sizes)
    for name, parameter in model.named_parameters():  # as from_pretrained keeps them
        if set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.float()
    return model, {
        "hidden_states": torch.randn(1, 16, 21, height // 8, width // 8),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "timestep": torch.tensor([500]),
    }


def wan() -> Built:
    """Wan 2.1 1.3B at 480p and 81 frames."""
    return _wan(480, 832, num_attention_heads=12, ffn_dim=8960, num_layers=30)


def wan_14b() -> Built:
    """Wan 2.1 14B at 720p and 81 frames, with 3 of its 40 blocks."""
    return _wan(720, 1280, num_attention_heads=40, ffn_dim=13824, num_layers=3)


def chroma() -> Built:
    """768 x 768 with two captions padded to 512, and 6 of its 57 blocks."""
    model = diffusers.ChromaTransformer2DModel(num_layers=3, num_single_layers=3)
    text = text_mask(300, 20, padded_to=512)
    return model, {
        "hidden_states": torch.randn(2, 2304, 64),
        "encoder_hidden_states": torch.randn(2, 512, 4096),
        "attention_mask": torch.cat([text, text.new_ones(2, 2304)], 1),
        "timestep": torch.tensor([0.5, 0.5]),
        **_positions(48, 512),
    }


MODELS = {each.__name__: each for each in (sdxl, flux, qwen_image, hunyuan_video, wan, wan_14b)}


def twin(model: Any) -> Any:
    """A copy that shares the weights, so that each backend can have a model of its own."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def add_lora(model: Any, rank: int, *targets: str) -> None:
    """On the attention's projections and on `targets`."""
    import peft

    modules = ["to_q", "to_k", "to_v", "to_out.0", *targets]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=modules)
    peft.inject_adapter_in_model(config, model)


def build(make: Callable[[], Built], device: str = "cuda") -> Built:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            return make()
    finally:
        torch.set_default_dtype(torch.float32)
