"""Tiny diffusers and transformers models with random weights, and inputs for them.

`MODELS[name](pad=True, dtype=...)` gives a model and its keywords: a batch of 2 whose second
prompt is padded.
"""

import functools

import diffusers
import torch
from torch import randn

BATCH, HEADS, TOKENS, SHORT_TOKENS, TEXT_DIM = 2, 2, 7, 3, 24
MODELS = {}


def _move(x, dtype, device):
    if isinstance(x, torch.Tensor):
        return x.to(device, dtype) if x.is_floating_point() else x.to(device)
    if isinstance(x, list):
        return [_move(i, dtype, device) for i in x]
    return x


def tiny(build):
    @functools.wraps(build)
    def make(pad=True, head_dim=16, dtype=torch.float32, device="cpu"):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, kwargs = build(pad, head_dim)
            # Zero-initialised gates hide attention from the output, so a wrong backend would pass.
            with torch.no_grad():
                for p in model.parameters():
                    if not p.any() or not p.isfinite().all():
                        p.normal_(std=0.1)
        torch.nn.Module.to(model, device)
        if dtype != torch.float32:
            keep = getattr(model, "_keep_in_fp32_modules", None) or []  # as from_pretrained does
            for name, p in model.named_parameters():
                if not set(name.split(".")) & set(keep):
                    p.data = p.data.to(dtype)
        return model.eval(), {k: _move(v, dtype, device) for k, v in kwargs.items()}

    MODELS[build.__name__] = make
    return make


def run(model, kwargs):
    def leaves(x):
        if isinstance(x, torch.Tensor):
            return [x.flatten()]
        return [t for i in x for t in leaves(i)] if isinstance(x, (list, tuple)) else []

    return torch.cat(leaves(model(**kwargs, return_dict=False)))


def lengths(pad):
    return [TOKENS, SHORT_TOKENS if pad else TOKENS]


def text_mask(pad, dtype=torch.int64):
    return (torch.arange(TOKENS) < torch.tensor(lengths(pad))[:, None]).to(dtype)


def rope_axes(dim):
    return (dim // 2, dim // 4, dim // 4)


def grid_ids(axes=3):
    ids = torch.zeros(16, axes)
    ids[:, 1], ids[:, 2] = torch.arange(16) // 4, torch.arange(16) % 4
    return ids


def sigma():
    return torch.tensor([0.3, 0.8])


def steps():
    return torch.tensor([300, 800])


def _unet(dim):
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(HEADS * dim, HEADS * dim),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=HEADS,
        cross_attention_dim=TEXT_DIM,
    )  # attention_head_dim is really the head count here


@tiny
def unet(pad, dim):
    """As the SD and SDXL pipelines call it: no mask."""
    return _unet(dim), dict(
        sample=randn(BATCH, 4, 4, 4),
        timestep=steps(),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
    )


@tiny
def unet_masked(pad, dim):
    return _unet(dim), dict(
        sample=randn(BATCH, 4, 4, 4),
        timestep=steps(),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        encoder_attention_mask=text_mask(pad),
    )


@tiny
def vae(pad, dim):
    """One head as wide as the channels (512 in the real SD and Flux VAEs)."""
    model = diffusers.AutoencoderKL(
        block_out_channels=(dim, 2 * dim),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
    )
    return model, dict(sample=randn(BATCH, 3, 8, 8))


@tiny
def flux(pad, dim):
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=dim,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM,
        pooled_projection_dim=12,
        axes_dims_rope=rope_axes(dim),
    )
    return model, dict(
        hidden_states=randn(BATCH, 16, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        pooled_projections=randn(BATCH, 12),
        timestep=sigma(),
        img_ids=grid_ids(),
        txt_ids=torch.zeros(TOKENS, 3),
    )


@tiny
def flux2(pad, dim):
    model = diffusers.Flux2Transformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=dim,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM,
        timestep_guidance_channels=16,
        axes_dims_rope=(dim // 4,) * 4,
        guidance_embeds=False,
    )
    return model, dict(
        hidden_states=randn(BATCH, 16, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=sigma(),
        img_ids=grid_ids(4),
        txt_ids=torch.zeros(TOKENS, 4),
    )


def _chroma(pad, dim, mask_dtype):
    model = diffusers.ChromaTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=dim,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM,
        axes_dims_rope=rope_axes(dim),
        approximator_num_channels=16,
        approximator_hidden_dim=24,
        approximator_layers=1,
    )
    mask = torch.cat([text_mask(pad), torch.ones(BATCH, 16, dtype=torch.int64)], 1).to(mask_dtype)
    return model, dict(
        hidden_states=randn(BATCH, 16, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=sigma(),
        img_ids=grid_ids(),
        txt_ids=torch.zeros(TOKENS, 3),
        attention_mask=mask,
    )


@tiny
def chroma(pad, dim):
    return _chroma(pad, dim, torch.bool)


@tiny
def qwen_image(pad, dim):
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=8,
        out_channels=2,
        num_layers=2,
        attention_head_dim=dim,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM,
        axes_dims_rope=rope_axes(dim),
    )
    return model, dict(
        hidden_states=randn(BATCH, 16, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=sigma(),
        encoder_hidden_states_mask=text_mask(pad),
        img_shapes=[[(1, 4, 4)]] * BATCH,
    )


@tiny
def wan(pad, dim):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=HEADS,
        attention_head_dim=dim,
        in_channels=4,
        out_channels=4,
        text_dim=TEXT_DIM,
        freq_dim=16,
        ffn_dim=40,
        num_layers=1,
        rope_max_seq_len=16,
    )
    return model, dict(
        hidden_states=randn(BATCH, 4, 2, 8, 8),
        timestep=steps(),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
    )


@tiny
def hunyuan_video(pad, dim):
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=HEADS,
        attention_head_dim=dim,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=TEXT_DIM,
        pooled_projection_dim=12,
        rope_axes_dim=rope_axes(dim),
    )
    return model, dict(
        hidden_states=randn(BATCH, 4, 2, 8, 8),
        timestep=steps(),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        encoder_attention_mask=text_mask(pad),
        pooled_projections=randn(BATCH, 12),
        guidance=torch.full((BATCH,), 6000.0),
    )


@tiny
def ltx(pad, dim):
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=HEADS,
        attention_head_dim=dim,
        cross_attention_dim=HEADS * dim,
        num_layers=1,
        caption_channels=TEXT_DIM,
    )
    return model, dict(
        hidden_states=randn(BATCH, 32, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=steps(),
        encoder_attention_mask=text_mask(pad),
        num_frames=2,
        height=4,
        width=4,
    )


@tiny
def sd3(pad, dim):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=dim,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM,
        caption_projection_dim=HEADS * dim,
        pooled_projection_dim=12,
        pos_embed_max_size=8,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return model, dict(
        hidden_states=randn(BATCH, 4, 8, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        pooled_projections=randn(BATCH, 12),
        timestep=steps(),
    )


@tiny
def ernie_image(pad, dim):
    model = diffusers.ErnieImageTransformer2DModel(
        hidden_size=HEADS * dim,
        num_attention_heads=HEADS,
        num_layers=1,
        ffn_hidden_size=40,
        in_channels=8,
        out_channels=8,
        text_in_dim=TEXT_DIM,
        rope_axes_dim=rope_axes(dim),
    )
    return model, dict(
        hidden_states=randn(BATCH, 8, 4, 4),
        timestep=sigma() * 1000,
        text_bth=randn(BATCH, TOKENS, TEXT_DIM),
        text_lens=torch.tensor(lengths(pad)),
    )


@tiny
def sana(pad, dim):
    """Self-attention is linear (no softmax); only cross-attention can be dispatched."""
    model = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=HEADS,
        attention_head_dim=dim,
        num_layers=1,
        num_cross_attention_heads=HEADS,
        cross_attention_head_dim=dim,
        cross_attention_dim=HEADS * dim,
        caption_channels=TEXT_DIM,
        sample_size=4,
    )
    return model, dict(
        hidden_states=randn(BATCH, 4, 4, 4),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=steps(),
        encoder_attention_mask=text_mask(pad),
    )


@tiny
def cogvideox(pad, dim):
    model = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=HEADS,
        attention_head_dim=dim,
        in_channels=4,
        out_channels=4,
        time_embed_dim=16,
        text_embed_dim=TEXT_DIM,
        num_layers=1,
        sample_width=8,
        sample_height=8,
        sample_frames=5,
        max_text_seq_length=TOKENS,
    )
    return model, dict(
        hidden_states=randn(BATCH, 2, 4, 8, 8),
        encoder_hidden_states=randn(BATCH, TOKENS, TEXT_DIM),
        timestep=steps(),
    )


@tiny
def t5_encoder(pad, dim):
    """Text encoder from transformers: relative-position bias, no 1/sqrt(d) scale."""
    import transformers

    model = transformers.T5EncoderModel(
        transformers.T5Config(
            vocab_size=50, d_model=TEXT_DIM, d_kv=dim, d_ff=40, num_layers=1, num_heads=HEADS
        )
    )
    return model, dict(input_ids=torch.randint(50, (BATCH, TOKENS)), attention_mask=text_mask(pad))
