"""Choosing the first backend that fits a kind of call."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import hardware, probe
from attnsel.advice.causes import explain
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call
from attnsel.core.errors import Rejection, one_line
from attnsel.core.platform import Platform, on_device
from attnsel.dispatch.policy import candidates


@dataclass(frozen=True, eq=False)
class Choice:
    backend: str
    kernel: Kernel | None
    """None when no backend fits."""
    skipped: tuple[Rejection, ...]
    dense_mask: bool = False
    mask_decides: bool = False
    """A backend was passed over only for a mask, whose values might let it run after all."""
    measured: str = ""
    """The timings behind an automatic choice."""

    @property
    def takes_mask(self) -> bool:
        """The mask that it was chosen for, without knowing its values."""
        return self.kernel is not None and (self.dense_mask or self.kernel.key_padding)


@functools.lru_cache(maxsize=4096)
def _first_fit(backends: tuple[Backend, ...], call: Call) -> Choice:
    skipped: list[Rejection] = []
    mask_decides = False
    for backend in backends:
        platform = on_device(probe([backend]), *call.device)
        rejections = backend.rejections(platform, call)
        mask_decides |= bool(rejections) and all(each.subject == "mask" for each in rejections)
        skipped += rejections
        if rejections:
            continue
        try:
            kernel = backend.load(platform, call)
        except Exception as error:
            capturing = call.device[0] == "cuda" and torch.cuda.is_current_stream_capturing()
            if capturing or isinstance(error, torch.OutOfMemoryError):
                raise  # a passing state, which must not be remembered
            reason = f"its kernel does not load: {one_line(error)}"
            fix = explain(str(error)) or "Run `attnsel doctor`."
            skipped.append(Rejection(backend.name, "package", reason, fix))
            continue
        dense_mask = backend.limits(platform, call).dense_mask
        return Choice(backend.name, kernel, tuple(skipped), dense_mask, mask_decides)
    return Choice("", None, tuple(skipped), mask_decides=mask_decides)


def select(names: tuple[str, ...], call: Call) -> Choice:
    """With `auto` and `fast` in their fixed order."""
    return _first_fit(tuple(candidates(names, hardware_of(call.device), call)), call)


@functools.cache
def hardware_of(device: tuple[str, int | None]) -> Platform:
    return on_device(hardware(), *device)


def alternatives(call: Call) -> list[str]:
    """The exact backends whose limits admit `call`."""
    exact = [backend for backend in registry.all_backends() if backend.exact]
    platform = on_device(probe(exact), *call.device)
    return sorted(backend.name for backend in exact if not backend.rejections(platform, call))
