"""What a routed process tells its user: a few lines as it goes, and its report in a file."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from attnsel.core.folders import cache_folder

_REPORTS_KEPT = 100


def say(text: str) -> None:
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # in one piece among ranks


def is_first_rank() -> bool:
    """Not another rank, and not a worker, which would fill the screen with the same lines."""
    processes = sys.modules.get("multiprocessing.process")
    is_worker = processes is not None and processes.parent_process() is not None
    return not is_worker and os.environ.get("RANK", "0") == "0"


def reports_folder() -> Path:
    return cache_folder() / "reports"


class ReportFile:
    """It is replaced whole each time, so that killing the process loses only seconds of it."""

    def __init__(self, run: str) -> None:
        self._run, self._started = run or "enabled", time.strftime("%Y-%m-%d_%H-%M-%S")

    @property
    def path(self) -> Path:
        return reports_folder() / f"{self._started}_{self._run}_{os.getpid()}.txt"

    def write(self, text: str) -> None:
        """A folder that cannot be written costs only the file."""
        with contextlib.suppress(OSError):
            if not self.path.exists():
                reports_folder().mkdir(parents=True, exist_ok=True)
                for old in sorted(reports_folder().glob("*.txt"))[:-_REPORTS_KEPT]:
                    old.unlink(missing_ok=True)
            partial = self.path.with_suffix(".part")
            partial.write_text(f"{Path(sys.argv[0]).name}\n{text}\n", "utf-8", "replace")
            partial.replace(self.path)

    def has_others_of_its_run(self) -> bool:
        return any(reports_folder().glob(f"*_{self._run}_*.txt"))
