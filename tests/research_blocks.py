"""`research_blocks.py CHECKOUT` runs that project's own block, and prints its errors from float64.

It is run under `attnsel run --provide`, and knows nothing of attnsel.
"""

import functools
import importlib
import json
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch import nn

CHECKOUT = Path(sys.argv[1])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OFFSETS = torch.tensor([0, 29, 32, 64, 64], dtype=torch.int32)  # image and text, then padding


def randn(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def wan():
    for name in ("wan", "wan.modules"):  # their __init__ files load the whole pipeline
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(CHECKOUT.joinpath(*name.split(".")))]
    model = importlib.import_module("wan.modules.model")
    block = model.WanAttentionBlock(48, 32, 2)
    sizes = [torch.tensor([24, 18]), torch.tensor([[2, 3, 4], [2, 3, 3]])]
    text = [randn(2, 7, 48), torch.tensor([7, 3])]
    inputs = [randn(2, 24, 48), randn(2, 24, 6, 48), *sizes, model.rope_params(8, 24).to(DEVICE)]
    return block, [*inputs, *text], sys.modules["flash_attn"], "flash_attn_varlen_func"


def hunyuan_video():
    block = importlib.import_module("hyvideo.modules.models").MMDoubleStreamBlock(48, 2, 1)
    inputs = [randn(2, 24, 48), randn(2, 8, 48), randn(2, 48), *[OFFSETS.to(DEVICE)] * 2, 32, 32]
    return block, inputs, sys.modules["hyvideo.modules.attenion"], "flash_attn_varlen_func"


def framepack():
    sys.modules["diffusers_helper.utils"] = mock.Mock()  # video files, which need OpenCV
    # It pins diffusers 0.33, which still had this name.
    vars(importlib.import_module("diffusers.models.normalization"))["LayerNorm"] = nn.LayerNorm
    model = importlib.import_module("diffusers_helper.models.hunyuan_video_packed")
    mask = (*[OFFSETS.to(DEVICE)] * 2, 32, 32)
    inputs = [randn(2, 24, 48), randn(2, 8, 48), randn(2, 48), mask, randn(2, 24, 48)]
    function = "sageattn_varlen" if model.sageattn_varlen else "flash_attn_varlen_func"
    return model.HunyuanVideoTransformerBlock(2, 24, 1), inputs, model, function


def seedvr():
    blocks = importlib.import_module("models.dit.nablocks.mmsr_block")
    norm = importlib.import_module("models.dit.normalization").get_norm_layer("rms")
    block = blocks.NaSwinAttention(
        48, 48, 2, 24, True, True, norm, 1e-5, (2, 3, 3), "720pswin_by_size_bysize", False
    )
    shapes = [torch.tensor(each, device=DEVICE) for each in ([[3, 20, 30], [1, 4, 5]], [[5], [2]])]
    inputs = [randn(1820, 48), randn(7, 48), *shapes, blocks.Cache(disable=True)]
    return block, inputs, sys.modules["models.dit.attention"], "flash_attn_varlen_func"


def in_float64(factor, q, k, v, cu_seqlens_q, cu_seqlens_k, *_, **__):
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    outs = []
    for sequence in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        query, key, value = (x.double().transpose(0, 1) for x in sequence)
        outs.append((factor * query @ key.mT * q.shape[-1] ** -0.5).softmax(-1) @ value)
    return torch.cat(outs, 1).transpose(0, 1).contiguous().to(q.dtype)


def step(block, inputs):
    outputs = block(*inputs)
    output = torch.cat([x.flatten() for x in outputs])
    return output.detach(), torch.autograd.grad(output.square().sum(), inputs[0])[0]


sys.path.insert(0, str(CHECKOUT))
torch.manual_seed(0)
cases = {"Wan2.2": wan, "HunyuanVideo": hunyuan_video, "FramePack": framepack, "SeedVR": seedvr}
block, inputs, module, function = cases[CHECKOUT.name]()
for weight in block.to(DEVICE).parameters():  # gates start at zero, and would hide the attention
    nn.init.normal_(weight, *((0, 0.2) if weight.dim() > 1 else (0.7, 0.2)))
actual = step(block, inputs)
errors = []
for factor in (1, 2):  # the second shows that a wrong attention would be noticed
    with mock.patch.object(module, function, functools.partial(in_float64, factor)):
        pairs = zip(actual, step(block, inputs), strict=True)
    errors.append(max(float((x - y).norm() / y.norm()) for x, y in pairs))
print(json.dumps(errors))
