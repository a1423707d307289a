"""What the commands can learn without torch: the driver, the GPUs and the variables."""

from __future__ import annotations

import csv
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from attnsel.core.advice import cards

_PREFIXES = ("ATTNSEL_", "DIFFUSERS_ATTN_", "TORCH_CUDNN_SDPA_", "TORCH_ROCM_AOTRITON_")
_OTHERS = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")
_FIELDS = {
    "name": "name",
    "memory": "memory.total",
    "driver": "driver_version",
    "capability": "compute_cap",
}
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def variables() -> dict[str, str]:
    found = sorted(each for each in os.environ.items() if each[0] != "ATTNSEL_RUN")  # ours
    return {name: text for name, text in found if name.startswith(_PREFIXES) or name in _OTHERS}


def nvidia_gpus() -> list[dict[str, str]]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    query = [program, f"--query-gpu={','.join(_FIELDS.values())}", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            query, capture_output=True, text=True, errors="replace", timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(result.stdout.splitlines(), skipinitialspace=True)
    return [dict(zip(_FIELDS, row, strict=False)) for row in rows if len(row) >= 3]


def best_card(gpus: list[dict[str, str]]) -> cards.Card | None:
    """The newest, since that is where models run."""
    found = [
        cards.Card(gpu["name"], capability)
        for gpu in gpus
        if (
            capability := cards.capability_of(gpu.get("capability", ""))
            or cards.capability_of(gpu["name"])
        )
    ]
    return max(found, key=lambda card: card.capability, default=None)


def unused_gpu_problem(gpus: list[dict[str, str]], platform: dict[str, Any]) -> str | None:
    if not gpus or platform["gpus"]:
        return None
    start, cuda, driver = (
        f"torch cannot use the {gpus[0]['name']}:",
        platform["runtime"],
        gpus[0]["driver"],
    )
    if cuda is None:
        return (
            f"{start} torch {platform['torch']} is a CPU-only build. Uninstall it, and install a "
            "CUDA build with the command on PyTorch's Get Started page."
        )
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
    if driver.partition(".")[0].isdigit() and int(driver.partition(".")[0]) < oldest:
        return (
            f"{start} its CUDA {cuda} needs driver {oldest}, and this is {driver}. "
            "Update the driver, or install a torch for an older CUDA."
        )
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return f"{start} CUDA_VISIBLE_DEVICES hides it. Unset that."
    return f"{start} CUDA does not start. Restart the machine, or reinstall the driver."


def diffusers_variable_problem() -> str | None:
    """Its names are read from its source, since a bad one stops it from importing."""
    value = os.environ.get("DIFFUSERS_ATTN_BACKEND")
    spec = value is not None and importlib.util.find_spec("diffusers")
    source = spec and spec.origin and Path(spec.origin).parent / "models" / "attention_dispatch.py"
    if not source or not source.exists():
        return None
    names = re.findall(r'^    [A-Z_0-9]+ = "(\w+)"$', source.read_text("utf-8"), re.MULTILINE)
    if not names or value in names:
        return None
    return (
        f"diffusers does not know DIFFUSERS_ATTN_BACKEND={value!r}, and will fail to load its "
        "models. Unset it; its own name for SDPA is native."
    )
