"""`attnsel enable` and `attnsel disable`: one .pth file, which routes a whole environment."""

from __future__ import annotations

import json
import sysconfig
from pathlib import Path
from typing import Any

from attnsel.core.errors import UsageError
from attnsel.routing.launch.settings import Settings
from attnsel.startup import wait

# The first line is for `enabled`. Python runs the second, which outlives an uninstalled attnsel.
_CODE = """
try:
    from importlib.machinery import SourceFileLoader
    loader = SourceFileLoader("attnsel_wait", {path!a})
    wait = type(sys)(loader.name)
    wait.__file__ = loader.path
    loader.exec_module(wait)
    wait.install({settings!a})
except Exception:
    pass
"""


def _file() -> Path:
    return Path(sysconfig.get_path("purelib"), "attnsel-enable.pth")


def enabled() -> dict[str, Any] | None:
    """The settings in the file, if there is one."""
    try:
        settings = json.loads(_file().read_text("ascii").partition("\n")[0].removeprefix("# "))
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        return {}
    return dict(settings)


def change(settings: Settings | None) -> dict[str, Any]:
    """None removes the file."""
    was_enabled = _file().exists()
    try:
        if settings is None:
            _file().unlink(missing_ok=True)
        else:
            code = _CODE.format(path=wait.__file__, settings=settings.to_json())
            line = f"import sys; exec({code!a}, {{'sys': sys}})"
            _file().write_text(f"# {settings.to_json()}\n{line}\n", "ascii")
    except OSError as error:
        raise UsageError(
            f"Cannot change {_file()}: {error.strerror}. Use a virtual environment of your own, "
            "or start your program with `attnsel run`."
        ) from None
    return {"file": str(_file()), "enabled": enabled(), "was_enabled": was_enabled}


def render(result: dict[str, Any]) -> str:
    if result["enabled"] is None:
        return f"Removed {result['file']}." if result["was_enabled"] else "attnsel was not enabled."
    return (
        f"Every Python program of this environment now runs its attention on "
        f"{result['enabled']['backend']}.\nRestart any that is open. `attnsel disable` undoes "
        f"this, by removing {result['file']}."
    )
