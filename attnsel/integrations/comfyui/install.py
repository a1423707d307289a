"""`attnsel comfyui`. It needs no torch."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from attnsel.core.errors import UsageError

_LOADER = b'''"""Written by `attnsel comfyui`. Delete this file to remove attnsel's nodes."""

from attnsel.comfyui.nodes import NODE_CLASS_MAPPINGS
'''


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=Path, help="ComfyUI's folder, which holds custom_nodes")


def _custom_nodes(folder: Path) -> Path:
    if (folder / "custom_nodes").is_dir():
        return folder / "custom_nodes"
    near = [
        each for each in (folder / "ComfyUI", folder.parent) if (each / "custom_nodes").is_dir()
    ]
    problem = "holds no custom_nodes folder" if folder.is_dir() else "is not a folder"
    hint = f"Did you mean {near[0]}?" if near else "Pass ComfyUI's folder."
    raise UsageError(f"{folder} {problem}. {hint}")


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        path = _custom_nodes(options.folder.absolute()) / "attnsel_nodes.py"
        is_new = not path.exists()
        if is_new:
            with path.open("xb") as file:
                file.write(_LOADER)
        elif path.read_bytes() != _LOADER:
            raise UsageError(f"{path} holds something else. Rename it, and run this again.")
    except OSError as error:
        raise UsageError(f"The nodes cannot be installed: {error}") from None
    return {"path": str(path), "written": is_new, "python": sys.executable}


def render(result: dict[str, Any]) -> str:
    return (
        f"{'Wrote' if result['written'] else 'Already installed:'} {result['path']}\n"
        "Restart ComfyUI, and add the AttnselBackend node after the model's loader.\n"
        f"ComfyUI must run on a Python that has attnsel, such as {result['python']}"
    )
