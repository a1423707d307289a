"""When routing starts, and when the report is printed."""

from __future__ import annotations

import atexit
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from attnsel.core import budget, keeping, names
from attnsel.core.errors import AttnselError, listed
from attnsel.routing.launch.restart import follow_restarts
from attnsel.routing.launch.torch_import import ImportsTorch, after_torch, not_loading

if TYPE_CHECKING:
    from attnsel.routing.process import WholeProcess

_NOTHING_ROUTED = (
    "No call to scaled_dot_product_attention was routed. Child processes are not: "
    "put the launcher first, as in `torchrun -m attnsel run train.py`. "
    "A model that the script gave to set_backend keeps that backend and its own "
    "report; ATTNSEL_BACKEND overrides it."
)


def _say(text: str) -> None:
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # in one piece among ranks


def _exit(error: AttnselError) -> NoReturn:
    """Not an ordinary exception, which the script might catch and run on unrouted."""
    _say(f"attnsel: {error}")
    raise SystemExit(2)


class Flags(NamedTuple):
    """As they were typed."""

    max_error: str
    keep_outputs: str

    def parsed(self) -> dict[str, Any]:
        """Those that were given. It also raises for a bad variable, before the script starts."""
        budget.parse_max_error(os.environ.get(budget.VARIABLE, ""), budget.VARIABLE)
        keeping.parse_keep_outputs(os.environ.get(keeping.VARIABLE, ""), f" in {keeping.VARIABLE}")
        found = {
            "max_error": budget.parse_max_error(self.max_error, "--max-error"),
            "keep_outputs": keeping.parse_keep_outputs(self.keep_outputs, " in --keep-outputs"),
        }
        return {name: value for name, value in found.items() if value is not None}


class Session:
    def __init__(
        self, backend: str, flags: Flags, packages: Sequence[str], provide: Callable[..., None]
    ) -> None:
        self._options = flags.parsed()
        self._backend, self._process, self._provide = backend, os.getpid(), provide
        self._packages = names.parse_packages(packages) if packages else ()
        self._routing: WholeProcess | None = None

    def open(self) -> None:
        """Raises for all that can be refused without torch."""
        if "torch" in sys.modules:
            self._start()
        else:
            self._require_known_names()
            if importlib.util.find_spec("torch") is None:
                raise not_loading(ModuleNotFoundError("No module named 'torch'"))
            sys.meta_path[:0] = [after_torch(self._start, _exit), ImportsTorch(self._packages)]
        atexit.register(self._report)  # after the script's threads and its traceback
        others = [f"--provide={each}" for each in self._packages]
        others += [f"--{name.replace('_', '-')}={value}" for name, value in self._options.items()]
        follow_restarts(["--backend", "".join(self._backend.split()), *others], self._before_exec)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            if sys.platform != "win32":
                os.register_at_fork(after_in_child=self._leave_sigterm_alone)

    def _require_known_names(self) -> None:
        names.parse(self._backend, names.BUILT_IN)
        if not names.is_blank(override := os.environ.get(names.VARIABLE, "")):
            names.parse(override, names.BUILT_IN, f" in {names.VARIABLE}")

    def _start(self) -> None:
        from attnsel.routing.process import WholeProcess

        try:
            self._routing = WholeProcess(self._backend, **self._options)
            self._routing.start()
            if self._packages:
                self._provide(*self._packages)
        except AttnselError as error:
            _exit(error)
        provided = f", and providing {listed(self._packages)}" if self._packages else ""
        _say(f"attnsel: routing attention to {self._routing}{provided}.")

    def _report(self) -> None:
        if os.getpid() == self._process:
            rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
            summary = self._routing and self._routing.summary()
            print(end="", flush=True)
            _say(f"\nattnsel report{rank}\n{summary or _NOTHING_ROUTED}")

    def _before_exec(self, warning: str) -> None:
        if self._routing is not None and self._routing.summary():
            self._report()
        if warning:
            _say(f"attnsel: {warning}")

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
