"""Running `doctor`'s worker, and telling a crash or a hang from an answer."""

from __future__ import annotations

import json
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from attnsel.core.advice.messages import last_words
from attnsel.diagnose.worker import NEXT_BACKEND

# The worker sees the packages that this process sees, and no others.
_PROGRAM = (
    "import json, sys; sys.path[:], *options = json.loads(sys.stdin.readline()); "
    "from attnsel.diagnose.worker import main; main(*options)"
)


class WorkerLostError(Exception):
    pass


def _exit_status(code: int) -> str:
    if -code in list(signal.Signals):
        return signal.Signals(-code).name
    return f"exit code {code:#x}" if code > 255 else f"exit code {code}"


class Worker:
    def __init__(self, done: list[str], required: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name) / "output"
        with self._log.open("ab") as log:
            command, pipe = [sys.executable, "-c", _PROGRAM], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log)
        assert self._process.stdin is not None
        with self._process.stdin as request:
            request.write(json.dumps([list(map(str, sys.path)), done, required]).encode() + b"\n")
        self._lines: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(b'{"'):  # a sitecustomize may print too
                    self._lines.put(line)
        self._lines.put(None)

    def outputs(self) -> list[str]:
        """What was printed while torch loaded, and then during each backend's turn."""
        return [
            part.decode(errors="replace") for part in self._log.read_bytes().split(NEXT_BACKEND)
        ]

    def _last_words(self) -> str:
        line = last_words(self.outputs()[-1])
        return line and f" Its last output: {line}"

    def receive(self, seconds: float) -> dict[str, Any]:
        try:
            line = self._lines.get(timeout=seconds)
            if line is None:
                status = _exit_status(self._process.wait(seconds))
                raise WorkerLostError(f"crashed the process ({status}).{self._last_words()}")
        except (queue.Empty, subprocess.TimeoutExpired):
            raise WorkerLostError(f"hung: it gave no answer in {seconds:g} s.") from None
        message: dict[str, Any] = json.loads(line)
        return message

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()
