"""Each backend's state on this machine, proved by running a small call."""

from __future__ import annotations

from typing import Any

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import probe
from attnsel.core.backend import Backend
from attnsel.core.call import Call
from attnsel.core.errors import UnsupportedError, one_line
from attnsel.core.platform import Platform, each_device, package
from attnsel.diagnose import accuracy

_RAGGED = accuracy.Shape(1, 2, 100, 64, 77)
_TOLERANCE = {True: 0.01, False: 0.08}  # by whether the backend is exact


def _trial(backend: Backend) -> tuple[str, list[str]]:
    dtype = getattr(torch, accuracy.default_half())
    try:
        tensors = accuracy.gaussian_inputs(_RAGGED, dtype, accuracy.default_device())
        output, kernel = accuracy.run_on(backend.name, tensors)
        error = accuracy.relative_error(output, tensors)
    except UnsupportedError as refusal:
        return "broken", [each.reason for each in refusal.rejections]
    except Exception as failure:
        return "broken", [f"a small call raised {one_line(failure)}"]
    if not error < _TOLERANCE[backend.exact]:
        return "broken", [f"a small call was wrong, by a relative error of {error:.2f}."]
    return "works", [kernel]


def _state(backend: Backend, platform: Platform) -> tuple[str, list[str]]:
    rejections = backend.rejections(each_device(platform)[0], Call())
    if not rejections:
        return _trial(backend)
    found = [package(platform, each.distribution) for each in backend.requirements]
    if any(each is not None and each.error for each in found):
        return "broken", [str(each) for each in rejections]
    # Installing a package is no use on a device that cannot run it.
    on_device = [str(each) for each in rejections if each.subject == "device"]
    if on_device or not found:
        return "unsupported", on_device or [str(each) for each in rejections]
    return "missing", [str(each) for each in rejections]


def examine() -> tuple[Platform, list[dict[str, Any]]]:
    platform = probe(registry.all_backends())
    return platform, [
        dict(zip(("name", "state", "details"), (each.name, *_state(each, platform)), strict=True))
        for each in registry.all_backends()
    ]
