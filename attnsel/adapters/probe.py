"""Reading this machine into a Platform."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from attnsel.advice.target import this_os
from attnsel.core.backend import Backend, Requirement
from attnsel.core.call import dtype_name
from attnsel.core.errors import one_line
from attnsel.core.platform import Gpu, Package, Platform

_ALSO_PUBLISHED_AS = {"triton": ("triton-windows", "pytorch-triton")}


@functools.cache
def installed_version(distribution: str) -> str | None:
    for name in (distribution, *_ALSO_PUBLISHED_AS.get(distribution, ())):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


@functools.cache
def probe_package(requirement: Requirement) -> Package | None:
    """Import the package, since being installed says little about loading."""
    name, version = requirement.distribution, installed_version(requirement.distribution)
    if version is None and requirement.shares_module:
        return None
    try:
        module = importlib.import_module(requirement.module)
    except (Exception, SystemExit) as error:
        missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else None
        if version is None and f"{requirement.module}.".startswith(f"{missing}."):
            return None
        return Package(name, version or "unknown", one_line(error))
    try:
        getattr(module, requirement.attribute)
    except Exception as error:  # a lazy module may say why
        error_text = f"{requirement.module} has no {requirement.attribute}."
        if "has no attribute" not in str(error):
            error_text = one_line(error).partition(" Install mslk")[0]
        return None if version is None else Package(name, version, error_text)
    return Package(name, version or str(getattr(module, "__version__", "unknown")))


def _cudnn_version() -> tuple[int, int] | None:
    try:
        number = torch.backends.cudnn.version()
    except RuntimeError:  # an incompatible cuDNN came first on the library path
        return None
    if number is None:
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, rest // 100


@functools.cache
def hardware() -> Platform:
    """Everything but the packages and autocast."""
    accelerator, gpus = "cpu", []
    if torch.cuda.is_available():
        accelerator = "rocm" if torch.version.hip else "cuda"
        gpus = [
            Gpu(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
            for index in range(torch.cuda.device_count())
        ]
    elif torch.backends.mps.is_available():
        accelerator = "mps"
    return Platform(
        os=this_os(),
        torch=str(torch.__version__),
        accelerator=accelerator,
        runtime=torch.version.hip or torch.version.cuda,
        gpus=tuple(gpus),
        cudnn=_cudnn_version() if accelerator == "cuda" else None,
        torch_flash=torch.backends.cuda.is_flash_attention_available(),
        triton_interpreter=os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on"),
    )


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def probe(backends: Iterable[Backend]) -> Platform:
    """This machine, with the packages that `backends` use. No other package is imported."""
    machine = hardware()
    requirements = dict.fromkeys(each for backend in backends for each in backend.requirements)
    packages = tuple(filter(None, map(probe_package, requirements)))
    dtype = autocast_dtype("cuda" if machine.gpus else machine.accelerator)
    return replace(machine, packages=packages, autocast=dtype_name(dtype) if dtype else None)
