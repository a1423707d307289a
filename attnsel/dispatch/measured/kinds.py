"""Which calls share a measurement, and on which machines."""

from __future__ import annotations

import functools
import importlib.metadata
import math
import os
import platform as host
from typing import NamedTuple

import torch

from attnsel.core import torch_private
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch.select import hardware_of

_CUDNN_VARIABLES = ("TORCH_CUDNN_SDPA_PREFERRED", "TORCH_CUDNN_SDPA_DEPRIORITIZED")
_SHORTEST = 64  # below one tile, a length makes no difference


class Kind(NamedTuple):
    """Sizes are rounded to a power of two. The field names are part of the cache's format."""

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


def _bucket(size: float, least: int = 1) -> int:
    return max(least, 1 << round(math.log2(size)))


def _mask_form(inputs: Inputs, call: Call, reading: Reading) -> str:
    padding = reading.padding
    if padding is None or not padding.hides_keys:
        if inputs.mask is None:
            return "none"
        guard = " with a guard" if reading.empty_rows else ""
        return "learned" if call.mask_gradient else reading.kind + guard
    counts = padding.counts
    share = _bucket(inputs.key.shape[2] * len(counts) / sum(counts))
    layout = "holes" if padding.starts is None else "ends"
    return f"{layout} in {_bucket(len(counts))} samples, keeping 1/{share}"


def kind_of(inputs: Inputs, call: Call, reading: Reading) -> Kind:
    assert call.dtypes is not None
    batch, heads, queries, head_dim = inputs.query.shape
    return Kind(
        _bucket(batch * heads),
        _bucket(queries, _SHORTEST),
        _bucket(inputs.key.shape[2], _SHORTEST),
        head_dim,
        inputs.value.shape[3],
        inputs.grouped,
        "/".join(dict.fromkeys(call.dtypes)),
        _mask_form(inputs, call, reading),
        call.causal,
        call.dropout > 0,
        call.training,
    )


def describe(inputs: Inputs, kind: Kind) -> str:
    shape = "x".join(map(str, inputs.query.shape))
    keys = "" if inputs.key.shape[2] == inputs.query.shape[2] else f":{inputs.key.shape[2]}"
    traits = {"masked": kind.mask != "none", "causal": kind.causal, "training": kind.training}
    return " ".join([shape + keys, kind.dtype, *(name for name, on in traits.items() if on)])


@functools.cache
def _versions() -> dict[str, str]:
    names = ("attnsel", "triton", "triton-windows")
    return {n: each.version for n in names for each in importlib.metadata.distributions(name=n)}


def machine(call: Call) -> dict[str, object]:
    """A package's own version is in its candidate's label."""
    platform = hardware_of(call.device)
    processor = f"{platform.accelerator} {host.machine()}, {torch.get_num_threads()} threads"
    return {
        "device": str(platform.gpus[0]) if platform.gpus else processor,
        "os": platform.os,
        "torch": platform.torch,
        "runtime": platform.runtime,
        "cudnn": platform.cudnn and "{}.{}".format(*platform.cudnn),
        "sdpa": [*torch_private.sdpa_switches(), *map(os.environ.get, _CUDNN_VARIABLES)],
        **_versions(),
    }
