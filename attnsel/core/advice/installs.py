"""What to install for each optional package, or why nothing fits."""

from __future__ import annotations

import functools
from platform import machine
from typing import NamedTuple

from packaging.version import Version

from attnsel.core.advice import catalogue, matching, shells
from attnsel.core.advice.cards import AMPERE, HOPPER, RTX_50, TURING, Card
from attnsel.core.advice.target import Target, architecture, parse_version, this_os, this_python

# The oldest and the newest card of each. The backends' Limits need torch, which may not load,
# so a test holds this table to them.
CARDS: dict[str, tuple[tuple[int, int], tuple[int, int] | None]] = {
    "flash-attn": (AMPERE, None),
    "flash-attn-3": (AMPERE, HOPPER),
    "sageattention": (TURING, None),
    "sageattn3": (RTX_50, None),
    "xformers": ((5, 0), None),
    "triton": (TURING, None),
    "comfy-kitchen": (TURING, None),
}
PACKAGES = tuple(CARDS)
# By torch's minor version.
TRITON = {7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8, 15: 9, 16: 9}
NEWEST_TRITON_WINDOWS = 8
# Up to torch 2.9, each release is for one torch. 0.0.36 has no attention code of its own.
XFORMERS = {
    "2.7.0": "0.0.30",
    "2.7.1": "0.0.31.post1",
    "2.8.0": "0.0.32.post2",
    "2.9.0": "0.0.33.post1",
    "2.9.1": "0.0.33.post2",
}
LATER_XFORMERS = "0.0.35"
KITCHEN = "comfy-kitchen>=0.2.29"  # the first with attention
_SAGE_WHEEL_CARDS = (AMPERE, (8, 6), (8, 7), (8, 9), HOPPER, RTX_50)


class Install(NamedTuple):
    note: str
    arguments: tuple[str, ...] = ()
    """For `pip install`. Empty if nothing fits."""
    wheel: catalogue.Wheel | None = None


def provenance() -> str:
    listed = catalogue.shipped().listed
    return f"The links come from their publishers' release lists of {listed}, and are untested."


def without_installs(target: Target) -> str:
    """What this card can use instead of a package."""
    if target.cuda is None:
        return "sdpa needs no install."
    if target.is_before(TURING):
        return "efficient needs no install."
    if target.is_before(AMPERE):
        return "efficient needs no install, and for sampling kitchen needs only comfy-kitchen."
    return "cudnn needs no install, and for sampling attnsel's INT8 kernels need only Triton."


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
        if near.publisher != catalogue.OFFICIAL and matching.built_for(near) < target.torch:
            why += f" Its publisher may have a newer one: {near.home}"
    return Install(why)


def _sage(target: Target) -> Install:
    if target.is_before(AMPERE):
        return Install(f"On the {target.card}, SageAttention needs the old Triton 3.2.")
    found = _listed_wheel("sageattention", target)
    if found.wheel is None:
        return Install(
            f"pip finds only SageAttention 1; version 2 is built from source. {found.note}"
        )
    if target.card and target.card.capability not in _SAGE_WHEEL_CARDS:
        return Install(f"SageAttention's wheels have no kernel for the {target.card}.")
    if Version(found.wheel.version) < Version("2.2.0.post6"):
        return Install(
            f"The SageAttention builds for torch {target.torch.public} can give NaN at some "
            "lengths. Those for torch 2.9.1 and later do not."
        )
    return found._replace(note=f"{found.note} It needs Triton too.")


def _xformers(target: Target) -> Install:
    torch, same = target.torch, "efficient is the same kernel."
    later = LATER_XFORMERS if torch.release[:2] >= (2, 10) else None
    version = XFORMERS.get(f"{torch.major}.{torch.minor}.{torch.micro}", later)
    if version is None or target.arch != "x86_64":
        nearest = "" if version else f" The nearest is for torch {min(XFORMERS)}."
        return Install(f"No xformers is known for {target}.{nearest} {same}")
    if target.card and target.card.capability > HOPPER:
        if Version(version) < Version("0.0.33"):
            return Install(f"This torch's xformers ends the process on the {target.card}.")
        if target.os == "windows":
            return Install(f"On Windows, xformers has no kernel of its own for the {target.card}.")
    note = f"xformers {version}, without its dependencies, which could replace torch."
    if not (target.cuda or "").startswith("12"):
        if target.os == "windows":
            return Install(
                f"The xformers that pip finds is built for CUDA 12. Install {version} with "
                f"--no-deps and the --index-url that this torch came from. {same}"
            )
        note += (
            " It is built for CUDA 12, so it also needs that runtime on the library path: "
            "nvidia-cuda-runtime-cu12 has it."
        )
    return Install(note, ("--no-deps", f"xformers=={version}"))


def triton_requirement(system: str, torch: Version) -> str | None:
    """The Triton that this torch's `torch.compile` works with, or on Windows the nearest."""
    minor = TRITON.get(torch.minor) if torch.major == 2 else None
    if minor is None:
        return None
    if system == "windows":
        return f"triton-windows>=3.{min(minor, NEWEST_TRITON_WINDOWS)},<3.{minor + 1}"
    return f"triton>=3.{minor},<3.{minor + 1}"


def _triton(target: Target) -> Install:
    name = "triton-windows" if target.os == "windows" else "triton"
    if target.is_before(AMPERE):
        return Install(f"Triton dropped the {target.card} in 3.3, the oldest that attnsel uses.")
    requirement = triton_requirement(target.os, target.torch)
    if requirement is None:
        near = min(TRITON, key=lambda each: abs(each - target.torch.minor))
        return Install(f"No {name} is known for {target}. The nearest is torch 2.{near}.")
    minor = TRITON[target.torch.minor]
    note = f"{name} 3.{minor}, which this torch pairs with, and all that the INT8 kernels need."
    if target.os == "windows" and minor > NEWEST_TRITON_WINDOWS:
        note = (
            f"{name} 3.{minor} if it is out, which this torch pairs with. Otherwise "
            f"3.{NEWEST_TRITON_WINDOWS}, which is all that the INT8 kernels need, although "
            "torch.compile may not work with it."
        )
    if target.card and target.card.capability >= RTX_50 and minor < 5:
        note += " On this card it suits int8_full; int8_fp8 needs torch 2.9 and its Triton."
    return Install(note, (requirement,))


def _kitchen(target: Target) -> Install:
    if target.arch != "x86_64":
        return Install(f"No comfy-kitchen with CUDA kernels is known for {target}.")
    note = "comfy-kitchen, for the lossy kitchen backend. It needs NVIDIA's driver 580 or later."
    return Install(note, (KITCHEN,))


def _for_this_card(package: str, target: Target) -> Install:
    if target.card:
        (oldest, newest), found = CARDS[package], target.card.capability
        if not oldest <= found <= (newest or found):
            return Install(f"{package} does not run on the {target.card}.")
    special = {
        "sageattention": _sage,
        "xformers": _xformers,
        "triton": _triton,
        "comfy-kitchen": _kitchen,
    }
    return special[package](target) if package in special else _listed_wheel(package, target)


def install_for(package: str, target: Target) -> Install:
    if target.is_rocm and package == "sageattention":
        note = "sageattention 1.0.6, the version that runs on ROCm. It needs torch's own Triton."
        return Install(note, ("sageattention==1.0.6",))
    if target.cuda is None or target.os not in ("windows", "linux"):
        return Install(f"Wheels of {package} are known only for torch's CUDA builds.")
    return _for_this_card(package, target)


@functools.cache
def advice_for(
    package: str, system: str, torch: str, cuda: str | None, card: Card | None = None
) -> str:
    """As a rejection's fix, for this Python. Any command is on the second line."""
    version, here = parse_version(torch), system == this_os()
    if version is None:
        return f"`attnsel wheels {package}` prints the install command."
    arch = architecture(machine() if here else "amd64")
    target = Target(system, this_python(), version, cuda, arch, card=card)
    note, arguments, wheel = install_for(package, target)
    if not arguments:
        return f"{without_installs(target)} {note}"
    commands = shells.pip(["install", *arguments], shells.usual_shell(target), here)
    lines = [f"Install {note}", *commands, *[provenance()] * bool(wheel)]
    if wheel or package == "xformers":
        lines[0] += f" {without_installs(target)}"
    return "\n    ".join(lines)
