"""Attention over video, for want of a video model: dinov2-small on all frames of a panning clip."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from skimage import data
from transformers import AutoModel

import attnsel

FRAMES, ROWS, COLUMNS, PATCH = 16, 32, 48, 14
# Sparse attention was tuned on "astronaut".
HELD_OUT = ("coffee", "rocket", "chelsea", "immunohistochemistry")


def activations(photograph: str) -> list[list[torch.Tensor]]:
    """Each layer's q, k and v, as bfloat16 [1, 6, 24576, 64]."""
    torch.manual_seed(0)
    device, dtype = "cuda", torch.bfloat16
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(device, dtype)
    photo = torch.tensor(getattr(data, photograph)()).permute(2, 0, 1)[None] / 64 - 1.8
    photo = F.interpolate(photo, (512, 512), mode="bicubic")
    crops = [photo[..., 6 * i : 6 * i + 300, 4 * i : 4 * i + 420] for i in range(FRAMES)]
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
