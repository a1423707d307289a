"""Sample images from google/ddpm-cifar10-32 through attnsel, and print the report."""

from __future__ import annotations

import argparse

import torch
from diffusers import DDIMPipeline
from diffusers.utils import make_image_grid

import attnsel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto", help="a name, or names with commas")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--output", default="samples.png")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to(device)
    dtype = getattr(torch, options.dtype)
    try:
        attnsel.set_backend(pipeline, options.backend)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            images = pipeline(
                batch_size=options.images,
                num_inference_steps=options.steps,
                generator=torch.Generator().manual_seed(0),
            ).images
    except attnsel.AttnselError as error:
        raise SystemExit(str(error)) from None

    make_image_grid(images, rows=1, cols=len(images)).save(options.output)
    print(attnsel.report(pipeline))
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
