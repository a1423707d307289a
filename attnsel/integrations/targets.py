"""Which modules a model or a pipeline stands for."""

from __future__ import annotations

import re

from torch import nn

from attnsel.core.errors import UsageError, listed

_DENOISER = re.compile(r"unet|transformer|controlnet|^(prior|decoder|dit|super_res_\w+)$")


def components(model: object) -> dict[str, nn.Module]:
    """The modules by the prefix of their layers' names, which for a lone module is empty."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)
    if not isinstance(parts, dict):
        raise UsageError(
            f"Expected a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}. "
            "For a single call, use attnsel.attention."
        )
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def is_denoiser(component: str) -> bool:
    return not component or bool(_DENOISER.search(component))


def denoisers(model: object) -> dict[str, nn.Module]:
    """A named backend is meant for these, and not for text encoders or the VAE."""
    parts = components(model)
    chosen = {name: part for name, part in parts.items() if is_denoiser(name)}
    if parts and not chosen:
        raise UsageError(
            f"{type(model).__name__} has no unet or transformer. "
            f"Pass the component that you mean: {listed(parts, 'or')}."
        )
    return chosen


def all_modules(parts: dict[str, nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(module for part in parts.values() for module in part.modules()))
