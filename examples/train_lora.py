"""Fine-tune google/ddpm-cifar10-32 with a LoRA on its attention, on a CPU or a GPU."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy
import peft
import torch
from diffusers import DDPMPipeline
from PIL import Image, ImageOps

import attnsel


def training_images(folder: Path | None) -> torch.Tensor:
    """[N, 3, 32, 32] from -1 to 1. Without a folder, coloured checkerboards."""
    if folder is None:
        squares = (torch.arange(32)[:, None] // 4 + torch.arange(32) // 4) % 2 * 2 - 1
        return squares * (torch.rand(64, 3, 1, 1) * 0.7 + 0.3)
    paths = [p for p in folder.glob("*") if p.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")]
    if not paths:
        raise SystemExit(f"{folder} holds no PNG, JPEG or WebP image.")
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (32, 32)) for path in sorted(paths)]
    return torch.from_numpy(numpy.array(images)).permute(0, 3, 1, 2) / 127.5 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--images", type=Path, help="a folder (default: checkerboards)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--output", type=Path, default=Path("lora"))
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = training_images(options.images).to(device)

    pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(device)
    pipe.unet.enable_gradient_checkpointing()
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    unet = peft.get_peft_model(pipe.unet, lora)
    attnsel.set_backend(unet, options.backend, mask=False, training=True, on_nonfinite="raise")

    def loss_of(batch: torch.Tensor, seed: int) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(seed)
        noise = torch.randn(batch.shape, generator=generator, device=device)
        times = torch.randint(1000, (len(batch),), generator=generator, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            predicted = unet(pipe.scheduler.add_noise(batch, noise, times), times).sample
        return torch.nn.functional.mse_loss(predicted.float(), noise)

    before = torch.no_grad()(loss_of)(images[:8], -1)
    optimiser = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], lr=2e-3)
    for step in range(options.steps):
        loss = loss_of(images[torch.randint(len(images), (options.batch,))], step)
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    after = torch.no_grad()(loss_of)(images[:8], -1)

    unet.save_pretrained(str(options.output))
    print(attnsel.report(unet))
    print(f"Saved {options.output}. Loss on a fixed batch: {before:.5f} before, {after:.5f} after")


if __name__ == "__main__":
    try:
        main()
    except attnsel.AttnselError as error:
        raise SystemExit(str(error)) from None
