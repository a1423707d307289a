"""Routing a process that `attnsel run` or `attnsel enable` has reached."""

from __future__ import annotations

import contextlib
import importlib.abc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import attnsel
from attnsel.core.errors import AttnselError
from attnsel.routing.launch.session import Session
from attnsel.routing.launch.settings import Settings
from attnsel.startup import wait

_FOLDER = str(Path(__file__).with_name("path"))


def session_of(settings: Settings, is_named: bool) -> Session:
    return Session(settings, is_named, lambda *packages: attnsel.provide(*packages))


def in_this_process(settings: str) -> list[importlib.abc.MetaPathFinder]:
    """The finders that now wait for torch."""
    try:
        return session_of(Settings.from_json(settings), is_named=False).open()
    except AttnselError as error:
        print(f"attnsel: {error} This process is not routed.", file=sys.stderr)
        return []


def _stop_waiting() -> None:
    for waiter in wait.waiters():
        waiter.is_waiting = False


def pass_on(settings: Settings) -> None:
    """To every process that this one starts, in the place of any that it inherited."""
    _stop_waiting()
    others = [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x and x != _FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_FOLDER, *others])
    os.environ[wait.VARIABLE] = settings.to_json()


@contextlib.contextmanager
def unrouted() -> Iterator[None]:
    """For attnsel's own commands and their workers, which measure torch as it is."""
    _stop_waiting()
    before, os.environ[wait.VARIABLE] = os.environ.get(wait.VARIABLE), "off"
    try:
        yield
    finally:
        del os.environ[wait.VARIABLE]
        os.environ.update({} if before is None else {wait.VARIABLE: before})
