"""Where attnsel keeps its files."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

VARIABLE = "ATTNSEL_CACHE_DIR"


def typed_path(text: str) -> str:
    """cmd's `set` keeps the quotes, and Explorer's "Copy as path" adds them."""
    return os.path.expanduser(text.strip().strip("\"'").strip())


def cache_folder() -> Path:
    chosen = typed_path(os.environ.get(VARIABLE, ""))
    return Path(chosen or platformdirs.user_cache_dir("attnsel", False))
