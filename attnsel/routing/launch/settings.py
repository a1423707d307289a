"""The flags of `attnsel run` and `attnsel enable`, as they travel to other processes."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any, NamedTuple

from attnsel.core import budget, keeping, names, rule_text
from attnsel.core.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="a name, or names with commas")
    parser.add_argument(
        "--max-error", default="", help="the error allowed in each head of a lossy call (0.05)"
    )
    parser.add_argument(
        "--keep-outputs",
        default="",
        metavar="WHERE",
        help="spare attention's recompute under gradient checkpoints: auto, host, device or off",
    )
    parser.add_argument(
        "--provide",
        action="append",
        default=[],
        metavar="PACKAGES",
        help="route these too, installed or not: flash_attn, sageattention, xformers, with commas",
    )


class Settings(NamedTuple):
    backend: str
    options: dict[str, Any]
    """Those of `set_backend` that were given."""
    provide: tuple[str, ...]
    run: str = ""
    """It names the reports of one `attnsel run`."""

    @classmethod
    def of(cls, flags: argparse.Namespace, run: str = "") -> Settings:
        found = {
            "max_error": budget.parse_max_error(flags.max_error, "--max-error"),
            "keep_outputs": keeping.parse_keep_outputs(flags.keep_outputs, " in --keep-outputs"),
        }
        options = {name: value for name, value in found.items() if value is not None}
        packages = names.parse_packages(flags.provide) if flags.provide else ()
        return cls("".join(flags.backend.split()), options, packages, run)

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> Settings:
        try:
            found = json.loads(text)
            return cls(found["backend"], found["options"], tuple(found["provide"]), found["run"])
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"ATTNSEL_RUN is {text!r}; set it to off, or unset it.") from None

    def as_flags(self) -> list[str]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]
        return ["--backend", self.backend, *flags, *(f"--provide={x}" for x in self.provide)]

    def require_known_values(self) -> None:
        """Of the variables too, so that a typo shows before the program starts. Needs no torch."""
        names.parse(self.backend, names.BUILT_IN)
        if not names.is_blank(override := os.environ.get(names.VARIABLE, "")):
            names.parse(override, names.BUILT_IN, f" in {names.VARIABLE}")
        budget.parse_max_error(os.environ.get(budget.VARIABLE, ""), budget.VARIABLE)
        keeping.parse_keep_outputs(os.environ.get(keeping.VARIABLE, ""), f" in {keeping.VARIABLE}")
        origin = f" in {rule_text.VARIABLE}"
        for backend in rule_text.split(os.environ.get(rule_text.VARIABLE, ""), origin).values():
            names.parse(backend, names.BUILT_IN, origin)
