"""What ComfyUI loads from a clone of this repository in its custom_nodes folder."""

import importlib.util
import sys
from pathlib import Path

# A program beside a clone named attnsel finds this file too, and means the package.
if __name__ == "attnsel" or "attnsel" not in sys.modules:
    _path = Path(__file__).with_name("attnsel") / "__init__.py"
    _spec = importlib.util.spec_from_file_location("attnsel", _path)
    sys.modules["attnsel"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["attnsel"])
if __name__ != "attnsel":
    from attnsel.comfyui.nodes import *  # noqa: F403
