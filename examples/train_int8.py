"""Train a LoRA of dinov2-small with 8-bit attention, within an error budget.

The LoRA learns to give a noisy photograph the features of the clean one.
"""

from __future__ import annotations

import argparse

import peft
import torch
from skimage import data
from transformers import AutoModel

import attnsel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=448, help="of the photograph, in pixels")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-error", type=float, default=0.05)
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None].to(device) / 64 - 1.8
    photo = torch.nn.functional.interpolate(photo, options.side, mode="area")
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(device)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model)
    features = torch.autocast(device, torch.bfloat16)(lambda x: model(x).last_hidden_state)

    with torch.no_grad():
        target = features(photo)
    attnsel.set_backend(model, "fast_train", training=True, max_error=options.max_error)

    noisy = photo + 0.3 * torch.randn_like(photo)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    for step in range(options.steps):
        loss = (features(noisy) - target).float().square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    print(attnsel.report(model))


if __name__ == "__main__":
    main()
