"""What can run here, judged from plain values before any tensor exists."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from attnsel.adapters import probe, registry
from attnsel.core.backend import Backend
from attnsel.core.descriptions import DESCRIPTIONS
from attnsel.core.errors import Rejection, UsageError
from attnsel.core.platform import Platform, each_device
from attnsel.core.spec import CallSpec, MaskKind, MaskSpec, dtype_name
from attnsel.planning.candidates import rejections_of
from attnsel.planning.policy import BackendChoice, MaskPromise, fixed_order

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class BackendInfo:
    name: str
    label: str
    exact: bool
    rejections: list[Rejection]
    description: str
    """One sentence, for a menu."""

    @property
    def available(self) -> bool:
        return not self.rejections


def _float_name(dtype: object, argument: str) -> str:
    if dtype_name(dtype) not in _FLOATS:
        raise UsageError(f"{argument} is {dtype!r}; pass torch.bfloat16, float16 or float32.")
    return dtype_name(dtype)


def _mask_kind(mask: object) -> MaskKind:
    if mask is None or isinstance(mask, bool):
        return "dense" if mask else "none"
    if isinstance(mask, str) and mask == "padding":
        return "padding"
    raise UsageError(f"mask is {mask!r}; pass False, True, 'padding' or None.")


def declared_spec(
    dtype: object, autocast: object, mask: object, training: object, head_dim: object = None
) -> CallSpec:
    """The call that a user's declarations describe, once they prove valid."""
    if not isinstance(training, bool | None):
        raise UsageError(f"training is {training!r}; pass True or False.")
    if head_dim is not None and not (isinstance(head_dim, int) and head_dim > 0):
        raise UsageError(f"head_dim is {head_dim!r}; pass a positive integer or None.")
    name = None if dtype is None else _float_name(dtype, "dtype")
    casting = autocast is not None and autocast is not False
    if casting and name != "float64":
        name = _float_name(autocast, "autocast")
    kind, shape = _mask_kind(mask), () if head_dim is None else (0, 0, 0, head_dim)
    return CallSpec(
        query_shape=shape,
        key_shape=shape,
        value_shape=shape,
        query_dtype=name,
        key_dtype=name,
        value_dtype=name,
        mask=None if kind == "none" else MaskSpec(kind),
        training=bool(training),
        autocast=name if casting else None,
    )


def _on_any_device(backend: Backend, platform: Platform | None, spec: CallSpec) -> list[Rejection]:
    devices = each_device(platform or probe.probe([backend]))
    verdicts = [rejections_of(backend, device, spec) for device in devices]
    return verdicts[0] if all(verdicts) else []


def rejections_of_all(
    names: tuple[str, ...], spec: CallSpec, platform: Platform | None
) -> list[Rejection]:
    """Nothing if any of the backends fits; otherwise every reason of each."""
    rejections: list[Rejection] = []
    machine = platform or probe.hardware()
    for backend in dict.fromkeys(b for name in names for b in fixed_order(name, machine, spec)):
        reasons = _on_any_device(backend, platform, spec)
        if not reasons:
            return []
        rejections += reasons
    return rejections


def exact_alternatives(spec: CallSpec) -> list[str]:
    exact = (backend for backend in registry.all_backends() if backend.exact)
    return sorted(backend.name for backend in exact if not _on_any_device(backend, None, spec))


def check(
    backend: BackendChoice,
    *,
    dtype: torch.dtype | None = None,
    mask: MaskPromise = None,
    training: bool = False,
    head_dim: int | None = None,
    platform: Platform | None = None,
) -> list[Rejection]:
    """Every reason why `backend` could not run such calls; empty if it could.

    `platform` defaults to this machine, with the autocast that is on now.
    """
    if not isinstance(platform, Platform | None):
        raise UsageError(f"platform is {platform!r}; pass an attnsel.Platform or None.")
    autocast = (platform or probe.probe([])).autocast
    spec = declared_spec(dtype, autocast, mask, training, head_dim)
    return rejections_of_all(registry.parse_names(backend), spec, platform)


def backends(*, training: bool = False, dtype: torch.dtype | None = None) -> list[BackendInfo]:
    """Every backend, and whether this machine can run it so. This imports the optional packages."""
    spec = declared_spec(dtype, None, None, training)
    return [
        BackendInfo(
            *(each.name, each.label, each.exact, _on_any_device(each, None, spec)),
            DESCRIPTIONS.get(each.name, f"{each.label}, which this program registered."),
        )
        for each in registry.all_backends()
    ]
