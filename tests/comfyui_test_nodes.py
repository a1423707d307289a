"""Nodes that stand in for a text encoder and a VAE, and that misbehave as other nodes do."""

import folder_paths
import safetensors.torch
import torch
from comfy.ldm.wan.model import WanModel

import attnsel
from attnsel.adapters import sparse


def node(output, **inputs):
    def register(function):
        members = {
            "INPUT_TYPES": staticmethod(lambda: {"required": {n: (t,) for n, t in inputs.items()}}),
            "RETURN_TYPES": (output,) if output else (),
            "OUTPUT_NODE": not output,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


NODE_CLASS_MAPPINGS = {}


@node("CONDITIONING", seed="INT")
def RandomText(seed):
    return ([[torch.randn(1, 16, 4096, generator=torch.Generator().manual_seed(seed)), {}]],)


@node(None, latent="LATENT")
def Values(latent):
    return {"ui": {"values": latent["samples"].flatten().tolist()}}


@node("MODEL", model="MODEL")
def InBfloat16(model):
    model = model.clone()
    model.set_model_compute_dtype(torch.bfloat16)
    return (model,)


@node("MODEL", model="MODEL")
def WithoutOptions(model):
    """Its blocks call attention as PixArt's do, with no transformer_options."""

    def forget(sample, x, timestep, context, clip_fea, time_dim_concat, options, **kwargs):
        return sample(x, timestep, context, clip_fea, time_dim_concat, {}, **kwargs)

    model = model.clone()
    model.add_wrapper("diffusion_model", forget)
    return (model,)


def scaled_query(query, *args, **kwargs):
    return torch.nn.functional.scaled_dot_product_attention(query * 2, *args, **kwargs)


def out_of_memory_once(*args, failures=[torch.OutOfMemoryError("out of memory")], **kwargs):  # noqa: B006, B008
    if failures:
        raise failures.pop()
    return scaled_query(*args, **kwargs)


attnsel.register_backend("x2", scaled_query, exact=False)
attnsel.register_backend("x2_once_too_large", out_of_memory_once, exact=False)
sparse.SHORTEST = 32
torch.manual_seed(0)
tiny = WanModel(dim=256, num_heads=2, ffn_dim=64, num_layers=2, operations=torch.nn)
weights = {
    name: torch.randn(x.shape) * (x[0].numel() ** -0.5 if x.dim() > 1 else 1)
    for name, x in tiny.state_dict().items()
}
folder = f"{folder_paths.models_dir}/diffusion_models"
safetensors.torch.save_file(weights, f"{folder}/tiny.safetensors")
