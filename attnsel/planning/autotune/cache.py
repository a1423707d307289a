"""Timings in the user's cache folder. Whatever goes wrong here costs only a new measurement."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import hashlib
import json
import logging
import math
import secrets
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from attnsel.core.errors import Rejection
from attnsel.core.folders import cache_folder

FORMAT = 1
# A process that is killed outright looks like a crash, so one marker alone does not last.
_SECONDS_FOR_ONE_MARKER = 24 * 3600
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_attempts: set[Path] = set()


class DeviceLostError(RuntimeError):
    """A candidate left the GPU unusable for the rest of this process."""


def _path(*key: object) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"measurements-{FORMAT}" / digest[:24]


def _is_duration(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value) and value >= 0


def load(machine: Mapping[str, object], kind: Mapping[str, object]) -> dict[str, float]:
    """Seconds for each candidate's label."""
    try:
        stored = json.loads(_path(machine, kind).with_suffix(".json").read_bytes())
        if (stored["format"], stored["machine"], stored["kind"]) != (FORMAT, machine, kind):
            return {}
        timings = stored["timings"].items()
        return {label: each["seconds"] for label, each in timings if _is_duration(each["seconds"])}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}


def save(
    machine: Mapping[str, object], kind: Mapping[str, object], timings: Mapping[str, float]
) -> None:
    """Each kind of call has its own file, replaced whole, so that writers need no lock."""
    path, timings = _path(machine, kind).with_suffix(".json"), {**load(machine, kind), **timings}
    fields = {label: {"seconds": seconds} for label, seconds in timings.items()}
    entry = {"format": FORMAT, "machine": machine, "kind": kind, "timings": fields}
    draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(entry, indent=1))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _noting_stop_signals(marker: Path) -> Iterator[None]:
    """A signal that stops the process adds a traceback to the marker, and then takes effect."""
    if not hasattr(faulthandler, "register"):  # Windows, where Ctrl-C is an exception
        yield
        return
    # One that has a handler is the program's. Python's own getter does not see faulthandler's.
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    numbers = [n for name in _STOP_SIGNALS if not handler_of(n := getattr(signal, name))]
    with marker.open("ab") as file:
        try:
            for number in numbers:
                faulthandler.register(number, file, all_threads=True, chain=True)
            yield
        finally:
            for number in numbers:
                faulthandler.unregister(number)


@contextlib.contextmanager
def attempt(machine: Mapping[str, object], candidate: str) -> Iterator[None]:
    """Leave a marker that outlasts this block only if the process ends in it."""
    marker = _path(machine, candidate).with_suffix(f".{secrets.token_hex(8)}.crashed")
    lock = filelock.FileLock(marker.with_suffix(".lock"))
    leftovers = [marker, marker.with_suffix(".lock")]
    _attempts.add(marker)
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=0)
                marker.write_text(candidate, "utf-8")
                stack.enter_context(_noting_stop_signals(marker))
            yield
    except DeviceLostError:
        leftovers.clear()
        raise
    finally:
        _attempts.discard(marker)
        with contextlib.suppress(OSError):
            for path in leftovers:  # the marker goes while the lock is held
                path.unlink(missing_ok=True)
                lock.release()


def forget_attempts() -> None:
    """Of those that are under way."""
    for marker in list(_attempts):
        with contextlib.suppress(OSError):
            marker.unlink()


def _crash_markers(machine: Mapping[str, object], candidate: str) -> Iterator[Path]:
    """The markers of processes that are dead, and that no signal stopped."""
    stem = _path(machine, candidate)
    with contextlib.suppress(OSError, NotImplementedError):
        for marker in sorted(stem.parent.glob(f"{stem.name}.*.crashed")):
            lock = filelock.FileLock(marker.with_suffix(".lock"), timeout=0)
            with contextlib.suppress(filelock.Timeout, FileNotFoundError), lock:
                if marker.read_bytes() == candidate.encode():
                    yield marker


@functools.cache  # so that it is logged once
def _crash_rejection(backend: str, markers: str) -> Rejection:
    reason = "an earlier process ended while it was measured."
    rejection = Rejection(backend, "trial", reason, f"To try it again, delete {markers}.")
    logging.getLogger("attnsel").warning("attnsel: skipping %s: %s", backend, rejection)
    return rejection


def earlier_crash(machine: Mapping[str, object], candidate: str, backend: str) -> Rejection | None:
    markers = list(_crash_markers(machine, candidate))
    with contextlib.suppress(OSError):
        if markers and (
            markers[1:] or time.time() - markers[0].stat().st_mtime < _SECONDS_FOR_ONE_MARKER
        ):
            return _crash_rejection(backend, ", ".join(map(str, markers)))
    return None
