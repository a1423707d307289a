"""The child process in which `doctor` loads torch and the packages. It prints JSON lines."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

from attnsel.core.advice.messages import one_line
from attnsel.core.errors import UsageError
from attnsel.core.names import AUTOMATIC

NEXT_BACKEND = b"\0"
"""Parts one backend's output on stderr from the next one's."""


def _variable_problems() -> list[str]:
    from attnsel.planning.policy import requested_names, requested_policy, with_names
    from attnsel.planning.rules import requested_rules

    checks: list[Callable[[], object]] = [
        lambda: requested_names("auto"),
        lambda: requested_rules(None),
        lambda: with_names(requested_policy("sdpa"), ("auto",)),
    ]
    problems = []
    for check in checks:
        try:
            check()
        except UsageError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))


def _self_test() -> dict[str, Any]:
    """For each proof, why it failed or None. And the private names that this torch lacks."""
    from attnsel.compat import names, selftest
    from attnsel.routing.intercept import interception_failure

    proofs = {"interception": interception_failure(), "recompute": selftest.recompute_failure()}
    return proofs | {"missing": names.missing}


def _greeting(required: list[str]) -> dict[str, Any]:
    from attnsel.adapters import probe, registry

    try:
        named = registry.parse_names(required, " in --require") if required else ()
    except UsageError as error:
        return {"usage": str(error)}
    names = dict.fromkeys([*(backend.name for backend in registry.all_backends()), *named])
    return {
        "platform": dataclasses.asdict(probe.hardware()),
        "names": [name for name in names if name not in AUTOMATIC],
        "required": named,
        "problems": _variable_problems(),
        "self_test": _self_test(),
    }


def _device_is_usable() -> bool:
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main(done: list[str], required: list[str]) -> None:
    with open(os.dup(1), "w", encoding="ascii", buffering=1) as pipe:
        os.dup2(2, 1)  # packages print while they load

        def send(message: dict[str, Any]) -> None:
            pipe.write(json.dumps(message) + "\n")

        try:
            import torch  # noqa: F401

            send(greeting := _greeting(required))
        except Exception as error:
            send({"error": one_line(error)})
            return
        from attnsel.adapters import registry
        from attnsel.diagnose.backend_states import examine

        for name in greeting.get("names", ()):
            if name not in done:
                os.write(2, NEXT_BACKEND)
                state = examine(registry.backend_named(name))
                send(state | {"last": not _device_is_usable()})
