"""Attention over video, for want of a video model: dinov2-small on all frames of a panning clip."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from skimage import data
from transformers import AutoModel

import attnsel

ROWS, COLUMNS, PATCH = 32, 48, 14


def activations(photograph: str, frames: int, device: str) -> list[list[torch.Tensor]]:
    """Each layer's q, k and v, as bfloat16 [1, 6, frames * 1536, 64]."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(device, dtype)
    photo = torch.tensor(getattr(data, photograph)()).permute(2, 0, 1)[None] / 64 - 1.8
    photo = F.interpolate(photo, (512, 512), mode="bicubic")
    crops = [photo[..., 6 * i : 6 * i + 300, 4 * i : 4 * i + 420] for i in range(frames)]
    clip = F.interpolate(torch.cat(crops), (PATCH * ROWS, PATCH * COLUMNS), mode="bicubic")
    clip = (clip + 0.1 * torch.randn_like(clip)).to(device, dtype)
    layers = []

    def keep(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: object) -> torch.Tensor:
        layers.append([x.bfloat16() for x in (q, k, v)])
        return F.scaled_dot_product_attention(q, k, v)

    attnsel.register_backend("keep", keep)
    with torch.no_grad(), attnsel.use_backend(model, "keep"):
        model.encoder(model.embeddings(clip)[:, 1:].flatten(0, 1)[None])
    return layers
