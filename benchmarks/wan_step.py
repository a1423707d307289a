"""One step of the Wan 2.1 1.3B transformer at 480p and 81 frames, with random weights."""

from __future__ import annotations

import contextlib

import peers
import torch
from diffusers import WanTransformer3DModel

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import timing


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
        latents = torch.randn(1, 16, 21, 60, 104).bfloat16()
        text, timestep = torch.randn(1, 512, 4096).bfloat16(), torch.tensor([500])
    for name, parameter in model.named_parameters():  # as from_pretrained casts them
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()

    def step() -> torch.Tensor:
        output: torch.Tensor = model(latents, timestep, text, return_dict=False)[0]
        return output

    rows: list[list[str]] = []
    for backend in ("plain diffusers", "int8_fp8", "int8", "fast", "plain diffusers"):
        plain = backend == "plain diffusers"
        with contextlib.nullcontext() if plain else attnsel.use_backend(model, backend):
            output = step().float()
            time = timing.milliseconds({backend: step}, latents.device)[backend]
        if not rows:
            baseline, expected = time, output
        difference = (output - expected).norm() / expected.norm()
        rows.append([backend, f"{time:.0f}", f"{baseline / time:.2f}", f"{difference:.4f}"])
    print(peers.versions(), table(["Backend", "ms", "Speed", "Output difference"], rows), sep="\n")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
