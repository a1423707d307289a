"""`attnsel doctor`: the platform, and each backend's state with its cause."""

from __future__ import annotations

import dataclasses
import os
import platform as host
import sys
from typing import Any

from attnsel.core.errors import UsageError, one_line
from attnsel.core.platform import sm
from attnsel.core.text import table

_VARIABLES = ("ATTNSEL_BACKEND", "DIFFUSERS_ATTN_BACKEND", "TRITON_INTERPRET")


def run() -> dict[str, Any]:
    result: dict[str, Any] = {
        "python": host.python_version(),
        "executable": sys.executable,
        "os": host.platform(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "platform": None,
        "backends": [],
        "problems": [],
    }
    try:
        import torch  # noqa: F401
    except Exception as error:
        result["problems"].append(f"torch does not load: {one_line(error)}. Reinstall torch.")
        return result
    from attnsel.diagnose.backend_states import examine
    from attnsel.dispatch.policy import requested_names

    platform, result["backends"] = examine()
    result["platform"] = dataclasses.asdict(platform)
    try:
        requested_names("auto")
    except UsageError as error:
        result["problems"].append(str(error))
    return result


def _torch_facts(platform: dict[str, Any]) -> list[tuple[str, str]]:
    build = [platform["torch"]]
    if platform["runtime"]:
        build.append(
            f"{'ROCm' if platform['accelerator'] == 'rocm' else 'CUDA'} {platform['runtime']}"
        )
    if platform["cudnn"]:
        build.append("cuDNN {}.{}".format(*platform["cudnn"]))
    gpus = [
        (f"GPU {index}", f"{gpu['name']} ({sm(gpu['capability'])})")
        for index, gpu in enumerate(platform["gpus"])
    ]
    packages = ", ".join(f"{each['name']} {each['version']}" for each in platform["packages"])
    devices = gpus or [("Device", platform["accelerator"])]
    return [("torch", ", ".join(build)), *devices, ("Packages", packages or "none")]


def render(result: dict[str, Any]) -> str:
    facts = [("Python", f"{result['python']} at {result['executable']}"), ("OS", result["os"])]
    facts += _torch_facts(result["platform"]) if result["platform"] else []
    facts += [("Variable", f"{name}={value}") for name, value in result["variables"].items()]
    parts = ["\n".join(f"{name:9} {value}" for name, value in facts)]
    if result["backends"]:
        rows = ([b["name"], b["state"], "\n".join(b["details"])] for b in result["backends"])
        parts.append(table(["Backend", "State", "Kernel or cause"], rows))
    return "\n\n".join([*parts, *result["problems"]])
