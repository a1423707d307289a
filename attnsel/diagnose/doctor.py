"""`attnsel doctor`: the machine, each backend's state with its cause, and what to use."""

from __future__ import annotations

import argparse
import contextlib
import platform as host
import sys
from typing import Any

from attnsel.core.advice.causes import (
    UNKNOWN,
    explain,
    explain_package,
    explain_torch,
    explain_warning,
)
from attnsel.core.errors import UsageError
from attnsel.core.names import AUTOMATIC
from attnsel.diagnose import machine, verdict
from attnsel.diagnose.supervisor import Worker, WorkerLostError

_SECONDS_FOR_TORCH, _SECONDS_ON_A_GPU, _SECONDS_ON_A_CPU = 120.0, 90.0, 20.0
_PROOFS = {
    "interception": "SDPA cannot be intercepted, so set_backend is refused",
    "recompute": "a recompute cannot be recognised, so checkpointed training is refused",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="NAME",
        help="exit with 1 unless this backend works; may be repeated",
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for each backend (default: 90; CPU: 20)"
    )


class _Progress:
    """Words on stderr, with no control codes, which a pipe or an old console would show."""

    def __init__(self) -> None:
        self._column = 0

    def show(self, word: str) -> None:
        if self._column + len(word) >= 78:
            self.end()
        sys.stderr.write(f" {word}" if self._column else word)
        sys.stderr.flush()
        self._column += len(word) + 1

    def end(self) -> None:
        sys.stderr.write("\n")
        self._column = 0


def _lost(name: str, error: WorkerLostError) -> dict[str, Any]:
    fix = explain(str(error)) or UNKNOWN
    return {"name": name, "state": "broken", "details": [f"it {error}", fix], "fatal": True}


def _add_warning(state: dict[str, Any], output: str) -> None:
    """A package may load only in part, and merely say so."""
    cause = explain_warning(output)
    if cause is not None and not any(cause in each for each in state["details"]):
        state["details"].append(f"It warned while loading. {cause}")


def _examine(options: argparse.Namespace, progress: _Progress) -> tuple[dict[str, Any], list[Any]]:
    """The worker's greeting and each backend's state. A new worker follows one that is lost."""
    states: list[dict[str, Any]] = []
    while True:
        done = [each["name"] for each in states]
        with contextlib.closing(Worker(done, options.require)) as worker:
            try:
                greeting = worker.receive(max(_SECONDS_FOR_TORCH, options.timeout or 0))
            except WorkerLostError as error:
                greeting = {"error": f"it {error}"}
            if "platform" not in greeting:
                return greeting, states
            usual = _SECONDS_ON_A_GPU if greeting["platform"]["gpus"] else _SECONDS_ON_A_CPU
            for name in greeting["names"][len(done) :]:
                progress.show(name)
                try:
                    states.append(worker.receive(options.timeout or usual))
                except WorkerLostError as error:
                    states.append(_lost(name, error))
                else:
                    _add_warning(states[-1], worker.outputs()[len(states) - len(done)])
                if states[-1].pop("last", True):
                    break
            if len(states) == len(greeting["names"]):
                return greeting, states


def _registered_states() -> list[dict[str, Any]]:
    """A function that this process registered is unknown to a worker."""
    if "attnsel.adapters.registry" not in sys.modules:
        return []
    from attnsel.adapters import registry
    from attnsel.diagnose.backend_states import examine

    return [examine(backend) for backend in registry.all_backends() if backend.fingerprint]


def _torch_failure(error: str) -> str:
    if error.startswith("UnsupportedError: "):
        return error.removeprefix("UnsupportedError: ")
    fix = explain_torch(error)
    if "named 'torch'" in error:
        fix = "Install torch with the command on PyTorch's Get Started page."
    return f"torch does not load: {error.rstrip('.')}. {fix or UNKNOWN}"


def _unreported_errors(platform: dict[str, Any], states: list[dict[str, Any]]) -> list[str]:
    """A backend may do without its package, or be unsupported before the package matters."""
    said = " ".join(detail for each in states for detail in each["details"])
    return [
        f"{each['name']} is installed but does not load: {each['error'].rstrip('.')}. "
        + explain_package(each["error"], each["version"], platform["torch"], platform["runtime"])
        for each in platform["packages"]
        if each["error"] and each["error"].rstrip(".") not in said
    ]


def _self_test_problems(self_test: dict[str, Any]) -> list[str]:
    fix = "Upgrade attnsel, or go back to an earlier torch."
    problems = [
        f"On this torch, {consequence} ({self_test[proof]}). {fix}"
        for proof, consequence in _PROOFS.items()
        if self_test[proof]
    ]
    if missing := ", ".join(self_test["missing"]):
        problems.append(f"This torch has no {missing}. What needs that is refused. {fix}")
    return problems


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.timeout is not None and not 0 < options.timeout <= 86400:
        raise UsageError(f"--timeout is {options.timeout:g}; pass a positive number of seconds.")
    progress = _Progress()
    progress.show("Checking torch")
    gpus = machine.nvidia_gpus()
    try:
        greeting, states = _examine(options, progress)
    finally:
        progress.end()
    if "usage" in greeting:
        raise UsageError(greeting["usage"])

    platform, problems = greeting.get("platform"), greeting.get("problems", [])
    if platform is None:
        problems.append(_torch_failure(greeting["error"]))
    else:
        states += _registered_states()
        packages = {p["name"]: p for each in states for p in each.pop("packages", [])}
        platform["packages"] = list(packages.values())
        problems += _unreported_errors(platform, states)
        problems.append(machine.unused_gpu_problem(gpus, platform))
        problems += verdict.install_problems(platform)
        problems += _self_test_problems(greeting["self_test"])
    working = {each["name"] for each in states if each["state"] == "works"}
    working |= set(AUTOMATIC) if working else set()
    return {
        "python": host.python_version(),
        "executable": sys.executable,
        "os": host.platform(),
        "nvidia_gpus": gpus,
        "variables": machine.variables(),
        "platform": platform,
        "self_test": greeting.get("self_test"),
        "backends": states,
        "problems": list(filter(None, [*problems, machine.diffusers_variable_problem()])),
        "unmet": [
            name for name in greeting.get("required", options.require) if name not in working
        ],
        "commands": verdict.commands(platform),
        "verdict": verdict.in_words(platform, gpus, states, greeting.get("self_test")),
        "recommended": verdict.recommended(states),
    }
