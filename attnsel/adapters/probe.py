"""Reading this machine into a Platform."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from attnsel.adapters.real_modules import import_real
from attnsel.compat.state import autocast_dtype
from attnsel.core.advice.messages import one_line
from attnsel.core.advice.target import installed_version as installed_version
from attnsel.core.advice.target import parse_version, this_os, too_old
from attnsel.core.backend import Backend, Requirement
from attnsel.core.errors import UnsupportedError
from attnsel.core.platform import Gpu, Package, Platform
from attnsel.core.spec import dtype_name


@functools.cache
def probe_package(requirement: Requirement) -> Package | None:
    """Import the package, since being installed says little about loading."""
    name, version = requirement.distribution, installed_version(requirement.distribution)
    if version is None and requirement.shares_module:
        return None
    try:
        module = import_real(requirement.module)
    except (Exception, SystemExit) as error:
        missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else None
        if version is None and f"{requirement.module}.".startswith(f"{missing}."):
            return None
        return Package(name, version or "unknown", one_line(error))
    try:
        function = getattr(module, requirement.attribute)
    except Exception as error:  # a lazy module may say why
        error_text = f"{requirement.module} has no {requirement.attribute}."
        if "has no attribute" not in str(error):
            error_text = one_line(error).partition(" Install mslk")[0]
        return None if version is None else Package(name, version, error_text)
    if function is None:
        where = getattr(module, "__file__", None) or requirement.module
        return Package(name, version or "unknown", f"{where} is an empty placeholder.")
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


def _without_gpus(accelerator: str) -> Platform:
    """This starts no driver, which a forked worker must not."""
    if problem := too_old(parse_version(torch.__version__)):
        raise UnsupportedError(problem)
    return Platform(
        os=this_os(),
        torch=str(torch.__version__),
        accelerator=accelerator,
        runtime=torch.version.hip or torch.version.cuda,
        torch_flash=torch.backends.cuda.is_flash_attention_available(),
        triton_interpreter=os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on"),
    )


@functools.cache
def hardware() -> Platform:
    """This machine, without its packages and autocast."""
    if not torch.cuda.is_available():
        others = {"mps": torch.backends.mps.is_available(), "xpu": torch.xpu.is_available()}
        return _without_gpus(next((name for name in others if others[name]), "cpu"))
    return replace(
        _without_gpus("cpu"),
        accelerator="rocm" if torch.version.hip else "cuda",
        gpus=tuple(
            Gpu(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
            for index in range(torch.cuda.device_count())
        ),
        cudnn=None if torch.version.hip else _cudnn_version(),
    )


@functools.cache
def hardware_of(device: torch.device) -> Platform:
    """This machine as a tensor on `device` sees it."""
    if device.type != "cuda":
        return _without_gpus(device.type)
    return replace(hardware(), gpus=(hardware().gpus[device.index or 0],))


def probe(backends: Iterable[Backend], device: torch.device | None = None) -> Platform:
    """This machine or one device, with the packages that `backends` use. No other is imported."""
    machine = hardware() if device is None else hardware_of(device)
    requirements = dict.fromkeys(each for backend in backends for each in backend.requirements)
    packages = tuple(filter(None, map(probe_package, requirements)))
    dtype = autocast_dtype("cuda" if machine.gpus else machine.accelerator)
    return replace(machine, packages=packages, autocast=dtype_name(dtype) if dtype else None)
