"""Timings in the user's cache folder. Whatever goes wrong here costs only a new measurement."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs

from attnsel.core.errors import Rejection

FORMAT = 1
VARIABLE = "ATTNSEL_CACHE_DIR"


class Timing(NamedTuple):
    seconds: float
    planning: float
    """Extra seconds for each length that the kernel has not seen."""


class DeviceLostError(RuntimeError):
    """A candidate left the GPU unusable for the rest of this process."""


def folder() -> Path:
    chosen = os.environ.get(VARIABLE, "").strip().strip('"')
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("attnsel", False)))


def _path(*key: object) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder() / f"measurements-{FORMAT}" / digest[:24]


def _is_duration(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value) and value >= 0


def load(machine: Mapping[str, object], kind: Mapping[str, object]) -> dict[str, Timing]:
    try:
        stored = json.loads(_path(machine, kind).with_suffix(".json").read_bytes())
        if (stored["format"], stored["machine"], stored["kind"]) != (FORMAT, machine, kind):
            return {}
        timings = {label: Timing(**fields) for label, fields in stored["timings"].items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}
    return {label: each for label, each in timings.items() if all(map(_is_duration, each))}


def save(
    machine: Mapping[str, object], kind: Mapping[str, object], timings: Mapping[str, Timing]
) -> None:
    """Each kind of call has its own file, replaced whole, so that writers need no lock."""
    path = _path(machine, kind).with_suffix(".json")
    fields = {label: each._asdict() for label, each in {**load(machine, kind), **timings}.items()}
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
def attempt(machine: Mapping[str, object], candidate: str) -> Iterator[None]:
    """Leave a marker that outlasts this block only if the candidate ends the process."""
    marker = _path(machine, candidate).with_suffix(f".{secrets.token_hex(8)}.crashed")
    lock = filelock.FileLock(marker.with_suffix(".lock"))
    with contextlib.suppress(OSError, NotImplementedError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
        marker.write_text(candidate, "utf-8")
    leftovers = [marker, marker.with_suffix(".lock")]
    try:
        yield
    except DeviceLostError:
        leftovers.clear()
        raise
    finally:
        with contextlib.suppress(OSError):
            for path in leftovers:  # the marker goes while the lock is held
                path.unlink(missing_ok=True)
                lock.release()


def _crash_marker(machine: Mapping[str, object], candidate: str) -> Path | None:
    """A marker whose lock no living process holds."""
    stem = _path(machine, candidate)
    with contextlib.suppress(OSError, NotImplementedError):
        for marker in stem.parent.glob(f"{stem.name}.*.crashed"):
            lock = filelock.FileLock(marker.with_suffix(".lock"), timeout=0)
            with contextlib.suppress(filelock.Timeout), lock:
                if marker.exists():
                    return marker
    return None


@functools.cache  # so that it is logged once
def _crash_rejection(backend: str, marker: Path) -> Rejection:
    reason = "an earlier process ended while it was measured."
    rejection = Rejection(backend, "trial", reason, f"To try it again, delete {marker}.")
    logging.getLogger("attnsel").warning("attnsel: skipping %s: %s", backend, rejection)
    return rejection


def earlier_crash(machine: Mapping[str, object], candidate: str, backend: str) -> Rejection | None:
    marker = _crash_marker(machine, candidate)
    return None if marker is None else _crash_rejection(backend, marker)
