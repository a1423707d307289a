"""`attnsel wheels`: the install commands for this machine, or for one that flags describe."""

from __future__ import annotations

import argparse
import platform as host
import re
from typing import Any

from packaging.version import Version

from attnsel.advice import installs, shells, target
from attnsel.advice.target import Target
from attnsel.core.errors import UsageError, nearest
from attnsel.core.text import paragraph

_SPELLINGS = {
    "flash-attn": ("flash", "flash2", "fa2", "flash-attention", "flash-attn-2"),
    "flash-attn-3": ("flash3", "fa3"),
    "sageattention": ("sage", "sageattn"),
    "xformers": (),
    "triton": ("triton-windows", "int8", "int8-fp8"),
}
_PACKAGES = {each: name for name, others in _SPELLINGS.items() for each in (name, *others)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", help=f"default: {', '.join(installs.PACKAGES)}")
    parser.add_argument("--os", type=str.lower, choices=["windows", "linux"])
    parser.add_argument("--python", help="such as 3.12, or 3.13t")
    parser.add_argument("--torch", help="such as 2.9.1, or 2.9.1+cu128")
    parser.add_argument("--cuda", help="that torch was built for, such as 12.8")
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
    cuda = cuda if options.cuda is None else _cuda(options.cuda)
    if cuda is None and options.torch is not None and not torch.local:
        raise UsageError("Pass --cuda too: the CUDA that torch was built for, such as 12.8.")
    return torch, cuda


def _target(options: argparse.Namespace) -> Target:
    system = options.os or target.this_os()
    here = system == target.this_os()
    return Target(
        system,
        target.this_python() if options.python is None else _python(options.python),
        *_torch_and_cuda(options),
        options.arch or (target.architecture(host.machine()) if here else "x86_64"),
        None if options.cxx11abi is None else options.cxx11abi == "true",
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    packages = dict.fromkeys(map(_package, options.packages or installs.PACKAGES))
    machine = _target(options)
    shell = options.shell or shells.usual_shell(machine)
    here = machine.is_this_interpreter and options.torch is None
    results = []
    for package in packages:
        note, arguments, wheel = installs.install_for(package, machine)
        command = shells.pip_install(arguments, shell, here) if arguments else None
        source = {"url": wheel and wheel.url, "publisher": wheel and wheel.publisher}
        results.append({"package": package, "command": command, "note": note, **source})
    result = {"machine": str(machine), "cuda": machine.cuda, "shell": shell}
    return result | {"packages": results, "provenance": installs.provenance()}


def render(result: dict[str, Any]) -> str:
    """A command is never wrapped, so that it can be copied."""
    parts = [f"For {result['machine']}"]
    if result["cuda"] is None:
        advice = (
            "No wheel fits: these packages need a CUDA build of torch. sdpa needs no install. "
            "With an NVIDIA GPU, install torch's CUDA build first; cudnn then needs no install, "
            "and int8 only Triton. To describe another machine, pass --torch and --cuda."
        )
        return "\n\n".join([*parts, paragraph(advice)])
    for each in result["packages"]:
        parts.append(
            paragraph(each["note"]) + (f"\n  {each['command']}" if each["command"] else "")
        )
    if any(each["url"] for each in result["packages"]):
        parts.append(paragraph(result["provenance"]))
    return "\n\n".join(parts)
