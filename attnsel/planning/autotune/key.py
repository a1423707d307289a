"""Which calls share a measurement, and on which machines."""

from __future__ import annotations

import functools
import os
import platform as host
from typing import NamedTuple

import torch

from attnsel.adapters.probe import hardware_of
from attnsel.core.advice.target import real_versions
from attnsel.core.spec import CallSpec
from attnsel.masks.padding import nearest_power_of_two

_CUDNN_VARIABLES = ("TORCH_CUDNN_SDPA_PREFERRED", "TORCH_CUDNN_SDPA_DEPRIORITIZED")
_SHORTEST = 64  # below one tile, a length makes no difference


class TuningKey(NamedTuple):
    """A kind of call, with sizes to the nearest power of two. It is part of the cache's format."""

    heads: int
    """Of all samples together."""
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    grouped: bool
    dtype: str
    mask: str
    causal: bool
    dropout: bool
    training: bool


def _mask_form(spec: CallSpec) -> str:
    mask = spec.mask
    if mask is None or mask.kind == "none":
        return "none"
    if mask.blocks is not None:
        count, tenths = nearest_power_of_two(mask.blocks.blocks), round(10 * mask.blocks.work)
        return (
            f"{count} blocks over {tenths}/10"
            + " sliding" * mask.blocks.slides
            + " with a guard" * mask.empty_rows
        )
    if mask.padding is None:
        kind = "bias on the keys" if spec.has_key_bias else mask.kind
        return "learned" if mask.gradient else kind + " with a guard" * mask.empty_rows
    layout, samples = (
        "holes" if mask.padding.holes else "ends",
        nearest_power_of_two(mask.padding.samples),
    )
    return f"{layout} in {samples} samples, keeping 1/{mask.padding.keys_per_kept_key}"


def tuning_key(spec: CallSpec) -> TuningKey:
    batch, heads, _, head_dim = spec.query_shape
    return TuningKey(
        heads=nearest_power_of_two(batch * heads),
        queries=max(_SHORTEST, nearest_power_of_two(spec.queries)),
        keys=max(_SHORTEST, nearest_power_of_two(spec.keys)),
        head_dim=head_dim,
        value_dim=spec.value_shape[3],
        grouped=spec.grouped,
        dtype="/".join(dict.fromkeys(spec.cast_dtypes)),
        mask=_mask_form(spec),
        causal=spec.causal,
        dropout=spec.dropout > 0,
        training=spec.training,
    )


def title(spec: CallSpec) -> str:
    """The call as the report shows it."""
    key, shape = tuning_key(spec), "x".join(map(str, spec.query_shape))
    keys = "" if spec.keys == spec.queries else f":{spec.keys}"
    traits = {"masked": key.mask != "none", "causal": key.causal, "training": key.training}
    return " ".join([shape + keys, key.dtype, *(name for name, on in traits.items() if on)])


@functools.cache
def _versions() -> dict[str, str]:
    names = ("attnsel", "triton", "triton-windows")
    return {name: version for name in names for version in real_versions(name)}


def machine(spec: CallSpec) -> dict[str, object]:
    """A package's own version is in its candidate's label."""
    platform = hardware_of(spec.device)
    processor = f"{platform.accelerator} {host.machine()}, {torch.get_num_threads()} threads"
    on = spec.enabled
    return {
        "device": str(platform.gpus[0]) if platform.gpus else processor,
        "os": platform.os,
        "torch": platform.torch,
        "runtime": platform.runtime,
        "cudnn": platform.cudnn and "{}.{}".format(*platform.cudnn),
        "sdpa": [on.flash, on.efficient, on.cudnn, *map(os.environ.get, _CUDNN_VARIABLES)],
        **_versions(),
    }
