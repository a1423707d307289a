"""The error of int8_train's gradients beside bfloat16's, on hard inputs and in dinov2-small."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from skimage import data
from transformers import AutoModel

import attnsel
from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from benchmarks.errors import hard_inputs
from benchmarks.shared.eight_bit import DEVICE, eight_bit

Attention = Callable[..., torch.Tensor]


def _errors(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str:
    return " ".join(
        f"{relative_error(x, y.double()):.3f}" for x, y in zip(actual, expected, strict=True)
    )


def synthetic_row(name: str, tensors: Sequence[torch.Tensor]) -> list[str]:
    gradient = torch.randn_like(tensors[0][:, :1])

    def gradients(attention: Attention, dtype: torch.dtype) -> Sequence[torch.Tensor]:
        leaves = [x[:, :1].to(dtype).detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(attention(*leaves), leaves, gradient.to(dtype))

    expected = gradients(F.scaled_dot_product_attention, torch.float64)
    found = (
        gradients(each, torch.bfloat16) for each in (F.scaled_dot_product_attention, eight_bit)
    )
    return [name, *(_errors(each, expected) for each in found)]


def dinov2_row() -> list[str]:
    """Of all layers' query, key and value weights, against float32."""
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(DEVICE, torch.float32)
    photo = torch.tensor(data.astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    photo, target = F.interpolate(photo, 336, mode="area"), torch.randn(1, 577, 384)
    weights = [x for name, x in model.named_parameters() if name.endswith("weight")]
    names = [name for name, _ in model.named_parameters() if name.endswith("weight")]

    def gradients(autocast: bool = False) -> list[torch.Tensor]:
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            features = model(photo.to(DEVICE)).last_hidden_state
        loss = F.mse_loss(features.float(), target.to(DEVICE))
        found = dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
        kinds = [(".query.", ".q_proj."), (".key.", ".k_proj."), (".value.", ".v_proj.")]
        return [torch.cat([x for n, x in found.items() if a in n or b in n]) for a, b in kinds]

    expected, autocast = gradients(), gradients(autocast=True)
    attnsel.register_backend("ours", lambda *x, **_: eight_bit(*(y.bfloat16() for y in x)).float())
    attnsel.set_backend(model, "ours")
    return ["dinov2-small", _errors(autocast, expected), _errors(gradients(), expected)]


def tables(options: argparse.Namespace) -> Iterator[str]:
    torch.manual_seed(0)
    rows = [dinov2_row()]
    cases = dict(hard_inputs.synthetic(128, torch.device(DEVICE)))
    lengths = (512, 75600, 75600)
    query, key, value = (torch.randn(1, 1, n, 128).to(DEVICE, torch.bfloat16) for n in lengths)
    cases["Gaussian, 75,600 keys"] = query, key, value
    rows += [synthetic_row(name, tensors) for name, tensors in cases.items()]
    yield table(["Input", "bfloat16: dq dk dv", "int8_train: dq dk dv"], rows)
