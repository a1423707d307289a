"""What to install for each optional package, or why nothing fits."""

from __future__ import annotations

import functools
from platform import machine
from typing import NamedTuple

from attnsel.advice import catalogue, matching, shells
from attnsel.advice.target import Target, architecture, parse_version, this_os, this_python

PACKAGES = ("flash-attn", "flash-attn-3", "sageattention", "xformers", "triton")
# By torch's minor version.
TRITON = {6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8, 15: 9, 16: 9}
NEWEST_TRITON_WINDOWS = 8
# Up to torch 2.9, each release is for one torch. 0.0.36 has no attention code of its own.
XFORMERS = {
    "2.6.0": "0.0.29.post3",
    "2.7.0": "0.0.30",
    "2.7.1": "0.0.31.post1",
    "2.8.0": "0.0.32.post2",
    "2.9.0": "0.0.33.post1",
    "2.9.1": "0.0.33.post2",
}
LATER_XFORMERS = "0.0.35"
_BUILT_IN = {
    "sageattention": "attnsel's int8 and int8_fp8 need only Triton, and cudnn needs no install.",
    "xformers": "efficient is the same kernel, and it and cudnn need no install.",
    "triton": "cudnn needs no install.",
}
_CUDNN = "cudnn needs no install, and for sampling attnsel's int8 needs only Triton."


class Install(NamedTuple):
    note: str
    arguments: tuple[str, ...] = ()
    """For `pip install`. None if nothing fits."""
    wheel: catalogue.Wheel | None = None


def provenance() -> str:
    listed = catalogue.shipped().listed
    return f"The links come from their publishers' release lists of {listed}, and are untested."


def _nothing(package: str, why: str) -> Install:
    return Install(f"{why} {_BUILT_IN.get(package, _CUDNN)}")


def _listed_wheel(package: str, target: Target) -> Install:
    wheel = matching.best_wheel(package, target)
    if wheel is not None:
        official = wheel.publisher == catalogue.OFFICIAL
        build = "the official build" if official else f"a third-party build by {wheel.publisher}"
        note = f"{package} {wheel.version}: {build}, for torch {wheel.torch} and CUDA {wheel.cuda}."
        return Install(note, (wheel.url,), wheel)
    why = f"No {package} wheel is known for {target}."
    near = matching.nearest_wheel(package, target)
    if near is not None:
        why += f" The nearest is for torch {matching.built_for(near)} with CUDA {near.cuda}."
    if package == "sageattention":
        why += " The one that pip finds by name is version 1; version 2 is built from source."
    return _nothing(package, why)


def _xformers(target: Target) -> Install:
    torch = target.torch
    later = LATER_XFORMERS if torch.release[:2] >= (2, 10) else None
    version = XFORMERS.get(f"{torch.major}.{torch.minor}.{torch.micro}", later)
    if version is None or target.arch != "x86_64":
        nearest = "" if version else f" The nearest is for torch {min(XFORMERS)}."
        return _nothing("xformers", f"No xformers is known for {target}.{nearest}")
    note = f"xformers {version}, without its dependencies, which could replace torch."
    if not (target.cuda or "").startswith("12"):
        note += (
            " It is built for CUDA 12, so it also needs that runtime on the library path: "
            "nvidia-cuda-runtime-cu12 has it."
        )
    return Install(note, ("--no-deps", f"xformers=={version}"))


def _triton(target: Target) -> Install:
    windows = target.os == "windows"
    name = "triton-windows" if windows else "triton"
    known = {t: v for t, v in TRITON.items() if not windows or v <= NEWEST_TRITON_WINDOWS}
    minor = known.get(target.torch.minor) if target.torch.major == 2 else None
    if minor is None:
        near = min(known, key=lambda each: abs(each - target.torch.minor))
        return _nothing(
            "triton", f"No {name} is known for {target}. The nearest is torch 2.{near}."
        )
    return Install(
        f"{name} 3.{minor}, which this torch pairs with, and all that int8 and int8_fp8 need.",
        (f"{name}>=3.{minor},<3.{minor + 1}",),
    )


def install_for(package: str, target: Target) -> Install:
    if target.cuda is None or target.os not in ("windows", "linux"):
        return Install(
            f"Wheels of {package} are known only for torch's CUDA builds; use sdpa here."
        )
    if package == "xformers":
        return _xformers(target)
    return _triton(target) if package == "triton" else _listed_wheel(package, target)


@functools.cache
def advice_for(package: str, system: str, torch: str, cuda: str | None) -> str:
    """As a rejection's fix, for this Python. Any command is on the second line."""
    version, here = parse_version(torch), system == this_os()
    if version is None:
        return _nothing(package, f"`attnsel wheels {package}` prints the install command.").note
    target = Target(
        system, this_python(), version, cuda, architecture(machine() if here else "amd64")
    )
    note, arguments, wheel = install_for(package, target)
    if not arguments:
        return note
    command = shells.pip_install(arguments, shells.usual_shell(target), here)
    lines = [_nothing(package, f"Install {note}").note, command, *[provenance()] * bool(wheel)]
    return "\n    ".join(lines)
