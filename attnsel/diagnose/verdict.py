"""What `doctor`'s findings come to: what to install first, and what to use."""

from __future__ import annotations

import platform as host
from typing import Any

from attnsel.core.advice import cards, installs, needs, shells, target
from attnsel.core.advice.target import Target, installed_version
from attnsel.core.errors import listed

Facts = dict[str, Any]
_OWN_KERNELS = ("cudnn", "sdpa")


def _target(platform: Facts | None) -> Target | None:
    torch = platform and target.parse_version(platform["torch"])
    if not platform or not torch:
        return None
    on_nvidia = platform["accelerator"] == "cuda"
    found = [cards.Card(gpu["name"], tuple(gpu["capability"])) for gpu in platform["gpus"]]
    return Target(
        platform["os"],
        target.this_python(),
        torch,
        platform["runtime"] if on_nvidia else None,
        target.architecture(host.machine()),
        card=max(found, key=lambda card: card.capability) if on_nvidia else None,
    )


def _need(platform: Facts | None) -> needs.Need | None:
    here = _target(platform)
    return needs.most_needed(here, installed_version) if here else None


def install_problems(platform: Facts) -> list[str]:
    here = _target(platform)
    if here is None:
        return []
    mismatch = needs.triton_mismatch(here, installed_version("triton"))
    if mismatch and not here.is_before(cards.AMPERE):  # for which no pair would do
        requirement = installs.triton_requirement(here.os, here.torch)
        mismatch += f' Install "{requirement}" instead.'
    return list(filter(None, [needs.torch_problem(here), mismatch]))


def commands(platform: Facts | None) -> list[str]:
    """The first command of `attnsel wheels`."""
    here, need = _target(platform), _need(platform)
    return shells.pip(need.arguments, shells.usual_shell(here), True) if here and need else []


def _working(states: list[Facts], exact: bool) -> list[str]:
    """A lossy backend counts only if `fast` may choose it."""
    working = (each for each in states if each["state"] == "works" and each["exact"] == exact)
    return [each["name"] for each in working if exact or each["automatic"]]


def in_words(
    platform: Facts | None, nvidia_gpus: list[Any], states: list[Facts], self_test: Facts | None
) -> str:
    if platform is None:
        return "Nothing can run until torch is fixed."
    if self_test and self_test["interception"]:
        return "attnsel cannot route a model on this torch."
    need, lossy = _need(platform), _working(states, exact=False)
    if not _working(states, exact=True) or (need and need.package == "torch"):
        return "Attention does not work here. Fix the problems above."
    if nvidia_gpus and not platform["gpus"]:
        return "Attention runs only on the CPU, since torch cannot use your GPU. Fix that first."
    where = platform["gpus"][0]["name"] if platform["gpus"] else platform["accelerator"].upper()
    parts = [f"Exact attention works on the {where}, for training and sampling."]
    if lossy:
        parts.append(f"For sampling, fast also tries the lossy {listed(lossy)}.")
    elif platform["gpus"]:
        parts.append("No 8-bit backend works yet, so fast is no faster than auto.")
    if need:
        parts.append(f"Install {need.package} with the command above.")
    if broken := [each["name"] for each in states if each["state"] == "broken"]:
        parts.append(f"{listed(broken)} {'are' if broken[1:] else 'is'} broken; see the table.")
    return " ".join(parts)


def recommended(states: list[Facts]) -> dict[str, str]:
    exact, lossy = _working(states, exact=True), _working(states, exact=False)
    training, sampling = "auto", "fast" if lossy else "auto"
    if any(each.get("fatal") for each in states):  # auto and fast would load that package
        exact = [name for name in _OWN_KERNELS if name in exact]
        training, sampling = ",".join(exact), ",".join(lossy[-1:] + exact)
    if not exact:
        return {}
    return {
        "training": f'attnsel.set_backend(model, "{training}", training=True)',
        "sampling": f'attnsel.set_backend(pipe, "{sampling}")',
    }
