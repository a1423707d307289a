"""`attnsel wheels`: the install commands for this machine, or for one that flags describe."""

from __future__ import annotations

import argparse
import platform as host
import re
from typing import Any

from packaging.version import Version

from attnsel.core.advice import cards, installs, needs, shells, target
from attnsel.core.advice.target import Target
from attnsel.core.errors import UsageError, nearest
from attnsel.core.text import paragraph
from attnsel.diagnose import machine

_SPELLINGS = {
    "flash-attn": ("flash", "flash2", "fa2", "flash-attention", "flash-attn-2"),
    "flash-attn-3": ("flash3", "fa3"),
    "sageattention": ("sage", "sageattn"),
    "sageattn3": ("sage3", "sageattention3", "sageattention-3"),
    "xformers": (),
    "triton": ("triton-windows", "int8", "int8-fp8", "int8-full", "flex"),
    "comfy-kitchen": ("kitchen",),
}
_PACKAGES = {each: name for name, others in _SPELLINGS.items() for each in (name, *others)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", help=f"default: {', '.join(installs.PACKAGES)}")
    parser.add_argument("--os", type=str.lower, choices=["windows", "linux"])
    parser.add_argument("--python", help="such as 3.12, or 3.13t")
    parser.add_argument("--torch", help="such as 2.9.1, or 2.9.1+cu128")
    parser.add_argument("--cuda", help="that torch was built for, such as 12.8")
    parser.add_argument("--gpu", help="such as 'RTX 3060', or sm86")
    parser.add_argument("--arch", type=target.architecture, choices=["x86_64", "aarch64"])
    parser.add_argument("--cxx11abi", type=str.lower, choices=["true", "false"])
    parser.add_argument("--shell", type=str.lower, choices=shells.SHELLS)


def _package(text: str) -> str:
    spelling = text.strip().lower().replace("_", "-")
    if spelling not in _PACKAGES:
        guess = nearest(spelling, _PACKAGES)
        hint = f" Did you mean {_PACKAGES[guess]!r}?" if guess else ""
        raise UsageError(f"Unknown package {text!r}.{hint} Choose from {', '.join(_SPELLINGS)}.")
    return _PACKAGES[spelling]


def _python(text: str) -> str:
    match = re.fullmatch(r"(?:cp|py)?3[.,]?(\d{1,2})(?:\.\d+)?(t?)", text.strip().lower())
    if match is None:
        raise UsageError(f"--python is {text!r}; pass a version such as 3.12.")
    return f"3.{int(match[1])}{match[2]}"


def _cuda(text: str) -> str:
    match = re.fullmatch(r"(?:cu|cuda ?)?(1\d)[.,]?(\d)(?:\.\d+)?", text.strip().lower())
    if match is None:
        raise UsageError(f"--cuda is {text!r}; pass torch.version.cuda, such as 12.8.")
    return f"{match[1]}.{match[2]}"


def _torch_and_cuda(options: argparse.Namespace) -> tuple[Version, str | None]:
    torch, cuda = target.installed_torch()
    if options.torch is not None:
        torch = target.parse_version(options.torch)
        if torch is None or len(torch.release) < 2:
            raise UsageError(f"--torch is {options.torch!r}; pass a version such as 2.9.1.")
        if torch.local:
            cuda = _cuda(torch.local) if torch.local.startswith("cu") else None
    if torch is None:
        raise UsageError("torch is not installed. Install it first, or pass --torch and --cuda.")
    if problem := target.too_old(torch):
        raise UsageError(f"{problem} Then run `attnsel wheels` again.")
    cuda = cuda if options.cuda is None else _cuda(options.cuda)
    if cuda is None and options.torch is not None and not torch.local:
        raise UsageError("Pass --cuda too: the CUDA that torch was built for, such as 12.8.")
    return torch, cuda


def _card(text: str) -> cards.Card:
    capability = cards.capability_of(text)
    if capability is None:
        raise UsageError(
            f"--gpu is {text!r}; pass an NVIDIA card such as 'RTX 3060', or its compute "
            "capability, such as sm86."
        )
    is_a_name = not re.fullmatch(r"sm.*|\d+[.,]\d", text.strip().lower())
    return cards.Card(" ".join(text.upper().split()) if is_a_name else "GPU", capability)


def _target(options: argparse.Namespace) -> Target:
    system = options.os or target.this_os()
    here = system == target.this_os()
    card = None if options.gpu is None else _card(options.gpu)
    return Target(
        system,
        target.this_python() if options.python is None else _python(options.python),
        *_torch_and_cuda(options),
        options.arch or (target.architecture(host.machine()) if here else "x86_64"),
        options.cxx11abi != "false",
        card or (machine.best_card(machine.nvidia_gpus()) if here else None),
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    packages = dict.fromkeys(map(_package, options.packages or installs.PACKAGES))
    wanted = _target(options)
    shell = options.shell or shells.usual_shell(wanted)
    here = wanted.is_this_interpreter and options.torch is None

    def version_of(package: str) -> str | None:
        return target.installed_version(package) if here else None

    def entry(package: str, note: str, arguments: tuple[str, ...]) -> dict[str, Any]:
        command, *others = shells.pip(arguments, shell, here) if arguments else [None]
        return {"package": package, "command": command, "other_shells": others, "note": note}

    results = []
    for package in packages:
        note, arguments, wheel = installs.install_for(package, wanted)
        note = note if arguments else f"{note} {installs.without_installs(wanted)}"
        source = {"url": wheel and wheel.url, "publisher": wheel and wheel.publisher}
        found = entry(package, note, arguments and ("install", *arguments))
        results.append(found | source | {"installed": version_of(package)})
    need = needs.most_needed(wanted, version_of)
    is_relevant = need and (not options.packages or need.package == "torch")
    return {
        "machine": str(wanted),
        "gpu": wanted.card and str(wanted.card),
        "cuda": wanted.cuda,
        "shell": shell.split()[0],
        "named": bool(options.packages),
        "first": entry(*need) if need and is_relevant else None,
        "packages": results,
        "instead": installs.without_installs(wanted),
        "provenance": installs.provenance(),
    }


def _commands(entry: dict[str, Any]) -> str:
    """A command is never wrapped, so that it can be copied."""
    return "".join(f"\n  {line}" for line in (entry["command"], *entry["other_shells"]))


def _offer(entry: dict[str, Any]) -> str:
    installed = f" You have {entry['installed']}." if entry["installed"] else ""
    return paragraph(entry["note"] + installed) + _commands(entry)


def render(result: dict[str, Any]) -> str:
    first, parts = result["first"], []
    if first:
        parts.append(f"Run this first:{_commands(first)}\n{paragraph(first['note'])}")
    parts.append(paragraph(f"For {', '.join(filter(None, [result['machine'], result['gpu']]))}"))
    if first and first["package"] == "torch":
        return "\n\n".join([*parts, "Then run `attnsel wheels` again."])
    others = [
        each for each in result["packages"] if each["package"] != (first or {}).get("package")
    ]
    offered = [each for each in others if each["command"]]
    if result["cuda"] is None and not offered:
        advice = (
            "No wheel fits: these packages need a CUDA build of torch. sdpa needs no install. "
            "To describe another machine, pass --torch, --cuda and --gpu."
        )
        return "\n\n".join([*parts, paragraph(advice)])
    if result["cuda"] and not result["gpu"]:
        parts[-1] += "\nThe card is not known. Pass --gpu to leave out what it cannot run."
    if offered and not result["named"]:
        parts.append(
            "The rest is optional." if first else "No install is needed. These are optional."
        )
    parts += map(_offer, offered)
    reasons = [e["note"].removesuffix(result["instead"]) for e in others if not e["command"]]
    if reasons:
        parts.append("\n".join(paragraph(each, 2) for each in (*reasons, result["instead"])))
    if any(each["url"] for each in result["packages"]):
        parts.append(paragraph(result["provenance"]))
    return "\n\n".join(parts)
