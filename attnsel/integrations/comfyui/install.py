"""`attnsel comfyui`. It needs no torch."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

from attnsel.core.errors import UsageError

_LOADER = b'''"""Written by `attnsel comfyui`. Delete this folder to remove attnsel's nodes."""

from attnsel.comfyui.nodes import *
'''
_SINGLE_FILE = _LOADER.replace(b"folder", b"file").replace(b"*", b"NODE_CLASS_MAPPINGS")
_ROOT = Path(__file__).parents[3]
# Where a wheel has them, and where a checkout does.
_EXAMPLES = ("attnsel/comfyui/example_workflows", "example_workflows")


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
    """ComfyUI finds examples only in a folder. A single file of ours gives way to that."""
    try:
        folder = _custom_nodes(options.folder.absolute()) / "attnsel_nodes"
        loader, single = folder / "__init__.py", folder.with_suffix(".py")
        for path in (loader, single):
            if path.exists() and path.read_bytes() not in (_LOADER, _SINGLE_FILE):
                raise UsageError(f"{path} holds something else. Rename it, and run this again.")
        is_new = not loader.exists()
        examples = next(_ROOT / each for each in _EXAMPLES if (_ROOT / each).is_dir())
        shutil.copytree(examples, folder / "example_workflows", dirs_exist_ok=True)
        loader.write_bytes(_LOADER)
        single.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"The nodes cannot be installed: {error}") from None
    return {"path": str(folder), "written": is_new, "python": sys.executable}


def render(result: dict[str, Any]) -> str:
    return (
        f"{'Wrote' if result['written'] else 'Already installed:'} {result['path']}\n"
        "Restart ComfyUI, and add the Attention Backend node after the model's loader.\n"
        f"ComfyUI must run on a Python that has attnsel, such as {result['python']}"
    )
