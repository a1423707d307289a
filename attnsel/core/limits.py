"""What a backend accepts, as data, and the one function that turns it into reasons."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnsel.core.errors import listed
from attnsel.core.platform import Platform, capability, sm
from attnsel.core.spec import CallSpec, dtype_name

Reason = tuple[str, str, str]  # subject, reason, fix

# On Gaussian inputs a sound 8-bit kernel is within 0.05, and a miscompiled one is nowhere near.
LOSSY_TOLERANCE = 0.08

_DEVICE_NAMES = {
    "cuda": "an NVIDIA GPU",
    "rocm": "an AMD GPU",
    "mps": "an Apple GPU",
    "xpu": "an Intel GPU",
    "cpu": "a CPU",
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The defaults accept everything."""

    devices: Sequence[str] | None = None
    """Any of "cuda", "rocm", "mps", "xpu" and "cpu"."""
    min_capability: tuple[int, int] | None = None
    max_capability: tuple[int, int] | None = None
    dtypes: Sequence[object] | None = None
    """torch dtypes, or their names."""
    max_head_dim: int | None = None
    dense_mask: bool = True
    """Without it, attnsel removes padded keys, runs blocks apart, and rejects any other mask."""
    mask_gradient: bool = True
    dropout: bool = True
    backward: bool = True


def _device_reasons(name: str, limits: Limits, platform: Platform) -> Iterator[Reason]:
    kind = platform.accelerator
    if limits.devices is not None and kind not in limits.devices:
        wanted = listed((_DEVICE_NAMES.get(each, each) for each in limits.devices), "or")
        fix = "Use sdpa here, or run the model on such a device."
        if kind == "cpu" and platform.runtime is None:
            fix = "This torch is a CPU build; if there is a GPU, install a build for it."
        yield (
            "device",
            f"the device is {_DEVICE_NAMES.get(kind, kind)}; {name} needs {wanted}.",
            fix,
        )
    elif kind == "cuda":
        gpu, oldest, newest = platform.gpus[0], limits.min_capability, limits.max_capability
        if oldest and capability(platform) < oldest:
            reason = f"{gpu} is too old; {name} needs {sm(oldest)} or later."
            yield "device", reason, "Use another backend on this GPU."
        if newest and capability(platform) > newest:
            reason = f"{gpu} is too new; {name} has kernels up to {sm(newest)}."
            yield "device", reason, "Use another backend on this GPU."


def _dtype_reasons(
    name: str, limits: Limits, platform: Platform, spec: CallSpec
) -> Iterator[Reason]:
    if limits.dtypes is None or not spec.dtypes:
        return
    allowed = [dtype_name(dtype) for dtype in limits.dtypes]
    wrong: dict[str, list[str]] = {}
    for tensor, dtype in zip(("query", "key", "value"), spec.cast_dtypes, strict=True):
        if dtype not in allowed:
            wrong.setdefault(dtype, []).append(tensor)
    seen = [f"{listed(ts)} {'is' if len(ts) == 1 else 'are'} {d}" for d, ts in wrong.items()]
    if not wrong and len(set(spec.cast_dtypes)) > 1 and "float32" not in allowed:
        seen = [f"query, key and value mix {listed(dict.fromkeys(spec.cast_dtypes))}"]
    if not seen:
        return
    target = "bfloat16" if "bfloat16" in allowed else allowed[0]
    fix, state = f"Cast the model to {target}.", ""
    if spec.autocast and "float64" not in wrong:
        fix, state = f"Autocast to {target} instead.", " under autocast"
    elif "float32" in wrong:
        device = "cuda" if platform.gpus else platform.accelerator
        state = " and autocast is off"
        fix = (
            f'Run under torch.autocast("{device}", torch.{target}), '
            f"or keep the model and any LoRA in {target}."
        )
    yield "dtype", f"{', '.join(seen)}{state}; {name} needs {listed(allowed, 'or')}.", fix


def reasons_against(
    name: str, limits: Limits, platform: Platform, spec: CallSpec
) -> Iterator[Reason]:
    """Every way in which the call, on the platform's first device, is outside `limits`."""
    yield from _device_reasons(name, limits, platform)
    yield from _dtype_reasons(name, limits, platform, spec)
    if limits.max_head_dim and spec.head_dim > limits.max_head_dim:
        yield (
            "head_dim",
            f"the head dim is {spec.head_dim}; {name} takes at most {limits.max_head_dim} here.",
            f'Give such layers a fallback: ["{name}", "sdpa"].',
        )
    if spec.blocks and spec.blocks.slides and not limits.dense_mask:
        reason = f"the mask has a sliding window, which runs as a mask; {name} takes none."
        yield "mask", reason, f'Give such calls a fallback: ["{name}", "sdpa"].'
    elif spec.mask_kind == "dense" and not (limits.dense_mask or spec.blocks):
        yield (
            "mask",
            f"there is a mask that may be more than key padding or blocks; {name} takes no other.",
            f'Give masked calls a fallback, ["{name}", "sdpa"], or declare mask="padding" '
            "if only padding comes.",
        )
    elif spec.mask_gradient and not limits.mask_gradient:
        yield (
            "mask",
            f"the mask needs a gradient; {name} computes none for it.",
            f'Detach the mask, or use a fallback: ["{name}", "sdpa"].',
        )
    if spec.dropout and not limits.dropout:
        yield (
            "dropout",
            f"dropout_p is {spec.dropout:g}; {name} has no dropout here.",
            "Call model.eval(), set the attention dropout to 0, or use sdpa.",
        )
    if spec.training and not limits.backward:
        yield (
            "training",
            f"gradients are needed; {name} has no backward here.",
            "Train on an exact backend such as auto, and sample under torch.no_grad().",
        )
