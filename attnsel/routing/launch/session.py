"""When routing starts, and when the user hears of it."""

from __future__ import annotations

import atexit
import importlib.abc
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from attnsel.core.errors import AttnselError, listed
from attnsel.routing.launch.log import ReportFile, is_first_rank, say
from attnsel.routing.launch.restart import follow_restarts
from attnsel.routing.launch.settings import Settings
from attnsel.routing.launch.torch_import import ImportsTorch, after_torch, not_loading

if TYPE_CHECKING:
    from attnsel.routing.process import WholeProcess

_NOTHING_ROUTED = (
    "No call to scaled_dot_product_attention was routed. If the program has an attention "
    "setting, choose SDPA there. A model that it gave to set_backend keeps that backend and its "
    "own report; ATTNSEL_BACKEND overrides it."
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0  # seconds between two looks at the report


class Session:
    """The routing of one process.

    `is_named` is for the script that `attnsel run` was given, which ends rather than run unrouted.
    Any other process runs on, and says nothing unless it has attention.
    """

    def __init__(self, settings: Settings, is_named: bool, provide: Callable[..., None]) -> None:
        self._settings, self._is_named, self._provide = settings, is_named, provide
        self._process, self._file = os.getpid(), ReportFile(settings.run)
        self._routing: WholeProcess | None = None
        self._next_look, self._pause = 0.0, _FIRST_PAUSE
        self._judged: set[str] = set()

    def open(self) -> list[importlib.abc.MetaPathFinder]:
        """Raises for all that can be refused without torch. Gives the finders that wait for it."""
        finders: list[importlib.abc.MetaPathFinder] = []
        if "torch" in sys.modules:
            self._start()
        else:
            self._settings.require_known_values()
            if self._is_named and importlib.util.find_spec("torch") is None:
                raise not_loading(ModuleNotFoundError("No module named 'torch'"))
            on_failure = self._fail if self._is_named else None
            finders = [after_torch(self._start, on_failure), ImportsTorch(self._settings.provide)]
            sys.meta_path[:0] = finders
        atexit.register(self._report)  # after the script's threads and its traceback
        if self._is_named:
            self._watch_for_the_end()
        return finders

    def _watch_for_the_end(self) -> None:
        if sys.flags.ignore_environment:  # an embedded Python, which PYTHONPATH does not reach
            follow_restarts(self._settings.as_flags(), say)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            if sys.platform != "win32":
                os.register_at_fork(after_in_child=self._leave_sigterm_alone)

    def _fail(self, error: Exception) -> None:
        if not self._is_named:
            return say(f"attnsel: this process is not routed. {error}")
        atexit.unregister(self._report)
        say(f"attnsel: {error}")
        raise SystemExit(2)  # not an ordinary exception, which the script might catch

    def _start(self) -> None:
        try:
            from attnsel.routing.process import WholeProcess

            routing = WholeProcess(self._settings.backend, self._look, **self._settings.options)
            routing.start()
            self._routing = routing
            if self._settings.provide:
                self._provide(*self._settings.provide)
        except Exception as error:
            if self._is_named and not isinstance(error, AttnselError):
                raise
            self._fail(error)
        if self._is_named:
            self._announce()

    def _announce(self) -> None:
        packages = self._settings.provide
        provided = f", and providing {listed(packages)}" if packages else ""
        say(f"attnsel: routing attention to {self._routing}{provided}.")

    def _look(self) -> None:
        """After each routed call. Now and then it saves the report, and says what was gained."""
        if time.monotonic() < self._next_look or self._routing is None:
            return
        is_first, self._next_look = not self._next_look, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._file.write(self._routing.summary())
        if not is_first_rank():
            return
        if is_first and not self._is_named:
            self._announce()
        if verdicts := dict(self._routing.verdicts(skip=self._judged)):
            lines = [f"attnsel: {model}: {verdict}" for model, verdict in verdicts.items()]
            lines += [f"attnsel: the report is kept in {self._file.path}"] * (not self._judged)
            self._judged.update(verdicts)
            say("\n".join(["", *lines]))  # below any progress bar

    def _report(self) -> None:
        if os.getpid() != self._process:
            return
        summary = self._routing.summary() if self._routing else ""
        title = "attnsel report" + (f", rank {os.environ['RANK']}" if "RANK" in os.environ else "")
        print(end="", flush=True)
        if summary:
            self._file.write(summary)
            is_shown = self._is_named or is_first_rank()
            say(f"\n{title}\n{summary}" if is_shown else f"{title}: {self._file.path}")
        # After an error, that error is the cause, and should be the last thing on the screen.
        elif self._is_named and not (
            hasattr(sys, "last_value") or self._file.has_others_of_its_run()
        ):
            say(f"\n{title}\n{_NOTHING_ROUTED}")

    def _leave_sigterm_alone(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, *_: object) -> None:
        if signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            return  # the script's own handler called this one, and may yet save a checkpoint
        self._leave_sigterm_alone()
        try:
            if self._routing is not None:
                self._routing.stop()
            self._report()
        finally:
            signal.raise_signal(signal.SIGTERM)
