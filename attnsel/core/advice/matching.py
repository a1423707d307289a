"""Which listed wheels fit a machine."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.version import Version

from attnsel.core.advice.cards import runs_on
from attnsel.core.advice.catalogue import OFFICIAL, Wheel, shipped
from attnsel.core.advice.target import Target

_ANY_CUDA_MINOR = "woct0rdho"  # says that only the major version has to match
_tags = functools.cache(parse_tag)


def built_for(wheel: Wheel) -> Version:
    return Version(wheel.torch.removeprefix(">="))


def _fits_torch(wheel: Wheel, torch: Version) -> bool:
    if wheel.torch.startswith(">="):
        return Version(torch.base_version) in SpecifierSet(wheel.torch)
    series = ".*" if len(built_for(wheel).release) == 2 else ""
    # A nightly has no fixed ABI.
    return not torch.is_prerelease and torch in SpecifierSet(f"=={wheel.torch}{series}")


def _fits_cuda(wheel: Wheel, target: Target) -> bool:
    """A CUDA runtime loads what an earlier one of its major version built."""
    if target.cuda is None or (
        target.card and "." in wheel.cuda and not runs_on(target.card, wheel.cuda)
    ):
        return False
    built, wanted = Version(wheel.cuda), Version(target.cuda)
    return built.major == wanted.major and (built <= wanted or wheel.publisher == _ANY_CUDA_MINOR)


def _installable(package: str, target: Target) -> list[Wheel]:
    return [
        wheel
        for wheel in shipped().wheels
        if wheel.package == package
        and not target.supported_tags.isdisjoint(_tags(wheel.tag))
        and (target.os != "linux" or (wheel.cxx11abi != "FALSE") == target.cxx11abi)
    ]


def _best(wheels: Iterable[Wheel], target: Target) -> Wheel | None:
    def merit(wheel: Wheel) -> tuple[object, ...]:
        # "torch 2.9" leaves the patch open, and only some wheels suit every patch.
        one_patch = len(built_for(wheel).release) == 3 and not wheel.torch.startswith(">=")
        certain = len(target.torch.release) > 2 or not one_patch
        # The Windows fork's later builds mend faults, which matters more than CUDA's minor version.
        own_cuda = wheel.cuda == target.cuda or "." not in wheel.cuda
        suits = own_cuda or wheel.publisher == _ANY_CUDA_MINOR
        rest = Version(wheel.version), own_cuda, Version(wheel.cuda), "manylinux" in wheel.tag
        return suits, wheel.publisher == OFFICIAL, certain, *rest

    return max(wheels, key=merit, default=None)


def best_wheel(package: str, target: Target) -> Wheel | None:
    """An official build before any other, and then the newest."""
    wheels = (each for each in _installable(package, target) if _fits_cuda(each, target))
    return _best((each for each in wheels if _fits_torch(each, target.torch)), target)


def nearest_wheel(package: str, target: Target) -> Wheel | None:
    """For the nearest torch, with the same CUDA if there is any such wheel."""

    def distance(wheel: Wheel) -> tuple[object, ...]:
        built, wanted = built_for(wheel), target.torch
        minors = (built.major - wanted.major) * 100 + built.minor - wanted.minor
        return not _fits_cuda(wheel, target), abs(minors), -minors, -built.micro

    return min(_installable(package, target), key=distance, default=None)
