"""`doctor`'s findings as text."""

from __future__ import annotations

from typing import Any

from attnsel.core.platform import sm
from attnsel.core.text import paragraph, table


def _package(package: dict[str, Any]) -> str:
    name = f"{package['name']} {package['version']}".removesuffix(" unknown")
    return f"{name} (does not load)" if package["error"] else name


def _facts(result: dict[str, Any]) -> list[tuple[str, str]]:
    facts = [("Python", f"{result['python']} at {result['executable']}"), ("OS", result["os"])]
    platform, seen = result["platform"], result["nvidia_gpus"]
    gpus = [f"{gpu['name']}, {gpu['memory']}" for gpu in seen]
    if platform:
        kind = "ROCm" if platform["accelerator"] == "rocm" else "CUDA"
        build = [
            platform["torch"],
            f"{kind} {platform['runtime']}" if platform["runtime"] else "no CUDA",
        ]
        build += ["cuDNN {}.{}".format(*platform["cudnn"])] if platform["cudnn"] else []
        facts.append(("torch", ", ".join(build)))
        gpus = [f"{gpu['name']} ({sm(gpu['capability'])})" for gpu in platform["gpus"]] or gpus
    facts += [("Driver", gpu["driver"]) for gpu in seen[:1]]
    facts += [(f"GPU {index}", gpu) for index, gpu in enumerate(gpus)]
    if platform:
        facts += [] if platform["gpus"] else [("Device", platform["accelerator"])]
        packages = ", ".join(map(_package, platform["packages"]))
        facts.append(("Packages", packages or "none"))
        proofs = {name: why for name, why in result["self_test"].items() if name != "missing"}
        verdicts = (f"{name} {'FAILS' if why else 'works'}" for name, why in proofs.items())
        facts.append(("Self-test", ", ".join(verdicts)))
    enabled = "no. `attnsel enable` would route every program of this environment."
    if result["enabled"] is not None:
        enabled = f"on {result['enabled'].get('backend', '?')}. `attnsel disable` turns that off."
    facts.append(("Enabled", enabled))
    return facts + [("Variable", f"{name}={value}") for name, value in result["variables"].items()]


def render(result: dict[str, Any]) -> str:
    parts = ["\n".join(paragraph(f"{name:9} {value}", indent=10) for name, value in _facts(result))]
    if result["backends"]:
        rows = ([b["name"], b["state"], "\n".join(b["details"])] for b in result["backends"])
        parts.append(table(["Backend", "State", "Kernel, or cause and fix"], rows))
    parts += map(paragraph, result["problems"])
    if result["commands"]:  # never wrapped, so that they can be copied
        parts.append("\n  ".join(["Run this first:", *result["commands"]]))
    if result["unmet"]:
        parts.append(paragraph(f"Required, but not working: {', '.join(result['unmet'])}."))
    lines = (f"For {use}:  {line}" for use, line in result["recommended"].items())
    parts.append("\n".join([paragraph(f"Verdict: {result['verdict']}"), *lines]))
    return "\n\n".join(parts)
