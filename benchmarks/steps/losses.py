"""Train a LoRA on a full-width Chroma, and compare each backend's loss and memory with SDPA's."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Iterator

import torch

import attnsel
from attnsel.core.text import table
from benchmarks.steps import models

PLAIN = "plain SDPA"


def train(backend: str, steps: int) -> tuple[torch.Tensor, float, str]:
    """Padded batches, a float32 LoRA, bfloat16 autocast, checkpoints and compiled blocks."""
    model, inputs = models.build(models.chroma)
    models.add_lora(model, 16, "proj_mlp")
    adapters = [each for each in model.parameters() if each.requires_grad]
    for parameter in adapters:
        parameter.data = parameter.data.float()
    optimiser = torch.optim.AdamW(adapters, lr=3e-4)
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True)
    if backend != PLAIN:
        attnsel.set_backend(model, backend, mask="padding", autocast=torch.bfloat16, training=True)

    torch.manual_seed(1)
    latents, mask, losses = inputs["hidden_states"], inputs["attention_mask"], []
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        lengths = torch.randint(8, 512, (2, 1)).to(mask.device)
        mask[:, :512] = torch.arange(512, device=mask.device) < lengths
        noise = torch.randn_like(latents)
        with torch.autocast(mask.device.type, torch.bfloat16):
            output = model(**inputs | {"hidden_states": (latents + noise) / 2}).sample
        loss = torch.nn.functional.mse_loss(output.float(), (noise - latents).float())
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    ran = ", ".join(f"{name} {count}" for name, count in attnsel.report(model).calls.items())
    return torch.stack(losses), torch.cuda.max_memory_allocated() / 2**30, ran


def tables(options: argparse.Namespace) -> Iterator[str]:
    rows: list[list[str]] = []
    for backend in (PLAIN, *(options.backends or ["flash", "cudnn", "auto"])):
        losses, peak, ran = train(backend, steps=50)
        if not rows:
            expected, baseline = losses, peak
        gap = ((losses - expected).abs() / expected).max()
        loss = f"{losses[0]:.4f} to {losses[-1]:.4f}"
        rows.append([backend, loss, f"{gap:.5f}", f"{peak:.2f}", f"{peak / baseline:.3f}", ran])
    yield table(["Backend", "Loss", "Largest gap", "Peak GiB", "x plain", "Calls"], rows)
