"""What a machine lacks most, and the pairs of packages that do not work together."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from packaging.requirements import Requirement

from attnsel.core.advice import cards, installs
from attnsel.core.advice.target import Target, parse_version

Versions = Callable[[str], str | None]
"""The installed version of a distribution."""


class Need(NamedTuple):
    package: str
    note: str
    arguments: tuple[str, ...]
    """For pip."""


def torch_problem(target: Target) -> str | None:
    """Why this build of torch cannot run the card."""
    if target.card is None or target.is_rocm:
        return None
    if target.cuda is not None and cards.runs_on(target.card, target.cuda):
        return None
    build = f"a build for CUDA {target.cuda}" if target.cuda else "a CPU-only build"
    return (
        f"torch {target.torch.public} is {build}, which cannot use the {target.card}. Uninstall "
        f"it, then run the command on PyTorch's Get Started page for {cards.cuda_for(target.card)}."
    )


def triton_mismatch(target: Target, installed: str | None) -> str | None:
    """A nightly torch and a ROCm one come with Tritons of their own."""
    wanted, found = (
        installs.triton_requirement(target.os, target.torch),
        parse_version(installed or ""),
    )
    if wanted is None or found is None or target.torch.is_prerelease or target.is_rocm:
        return None
    if found.base_version in Requirement(wanted).specifier:
        return None
    return (
        f"Triton {found.public} is installed, and torch {target.torch.public} pairs with "
        f"3.{installs.TRITON[target.torch.minor]}. torch.compile may fail on a GPU."
    )


def _wanted(target: Target) -> list[tuple[str, str]]:
    """Each package with what it gains, the largest gain first."""
    sampling = "It is for faster sampling with fast."
    if target.is_before(cards.AMPERE):
        return [("comfy-kitchen", sampling)]
    training = "It is for exact attention and training, and auto measures it against cudnn."
    # Elsewhere, torch has its own copy of FlashAttention.
    return [("triton", sampling), *[("flash-attn", training)] * (target.os == "windows")]


def most_needed(target: Target, version_of: Versions) -> Need | None:
    if problem := torch_problem(target):
        return Need("torch", problem, ("uninstall", "torch", "torchvision", "torchaudio"))
    for package, gain in _wanted(target):
        install, installed = installs.install_for(package, target), version_of(package)
        mismatch = triton_mismatch(target, installed) if package == "triton" else None
        if install.arguments and (mismatch or not _satisfies(installed, install)):
            note = f"{install.note} {mismatch or gain}"
            return Need(package, note, ("install", *install.arguments))
    return None


def _satisfies(installed: str | None, install: installs.Install) -> bool:
    if installed is None or install.arguments != (installs.KITCHEN,):
        return installed is not None
    version = parse_version(installed)
    return version is None or version in Requirement(installs.KITCHEN).specifier
