"""One backend's state on this machine, proved by running a small call."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from attnsel.adapters.probe import hardware_of, probe
from attnsel.core.advice.causes import UNKNOWN, explain
from attnsel.core.advice.messages import one_line
from attnsel.core.backend import Backend
from attnsel.core.errors import Rejection, UnsupportedError
from attnsel.core.platform import capability, each_device
from attnsel.core.spec import CallSpec
from attnsel.diagnose import accuracy
from attnsel.planning.candidates import rejections_of

_RAGGED = accuracy.Shape(1, 2, 100, 64, 77)
State = tuple[str, list[str]]


def _in_short(rejection: Rejection) -> str:
    """The lines after a fix's first hold a command that is too long for a table."""
    fix, _, command = rejection.fix.partition("\n")
    return f"{rejection.reason} {fix}" + (
        " `attnsel wheels` prints the command." if command else ""
    )


def _trial(backend: Backend, device: torch.device) -> State:
    dtype = getattr(torch, accuracy.default_half(device))
    try:
        tensors = accuracy.gaussian_inputs(_RAGGED, dtype, device)
        output, kernel = accuracy.run_on(backend.name, tensors)
        error = accuracy.relative_error(output, tensors)
    except UnsupportedError as refusal:
        return "broken", [_in_short(each) for each in refusal.rejections]
    except Exception as failure:
        said = one_line(failure)
        return "broken", [f"a small call raised {said}", explain(f"{failure} {said}") or UNKNOWN]
    if not error < accuracy.tolerance(backend.name, backend.exact):
        reason = f"a small call was wrong, by a relative error of {error:.2f}."
        return "broken", [f"{reason} Do not use it."]
    if kernel.startswith("sageattention 1.") and capability(hardware_of(device)) >= (8, 0):
        return "works", [kernel, "This is the slower version 1. See `attnsel wheels sage`."]
    return "works", [kernel, *filter(None, [explain(kernel)])]


def _state(backend: Backend, device: torch.device) -> State:
    platform = probe([backend], device)
    rejections = rejections_of(backend, platform, CallSpec())
    if not rejections:
        return _trial(backend, device)
    on_the_device = [each for each in rejections if each.subject == "device"]
    # Installing or mending a package is no use on a GPU that cannot run it.
    if any(each.error for each in platform.packages) and not (on_the_device and platform.gpus):
        return "broken", [_in_short(each) for each in rejections if each not in on_the_device]
    if on_the_device:
        return "unsupported", [each.reason for each in on_the_device]
    return "missing" if backend.requirements else "unsupported", [
        _in_short(each) for each in rejections
    ]


def examine(backend: Backend) -> dict[str, Any]:
    """On one GPU of each model. It works if it works on any."""
    platform = probe([backend])
    models = {each.gpus: index for index, each in reversed(list(enumerate(each_device(platform))))}
    states = {
        gpus: _state(backend, torch.device("cuda", index) if gpus else accuracy.default_device())
        for gpus, index in sorted(models.items(), key=lambda item: item[1])
    }
    state, details = max(states.values(), key=lambda each: each[0] == "works")
    others = [f"On {gpus[0]}: {each[1][0]}" for gpus, each in states.items() if each[0] != state]
    return {
        "name": backend.name,
        "state": state,
        "details": details + others,
        "exact": backend.exact,
        "automatic": backend.competes != "never" and not backend.trains_lossily,
        "packages": [dataclasses.asdict(each) for each in platform.packages],
    }
