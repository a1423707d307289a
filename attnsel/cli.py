"""The `attnsel` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import secrets
import sys
from collections.abc import Sequence
from typing import Any

from attnsel.core.advice.target import installed_version
from attnsel.core.errors import AttnselError, UsageError
from attnsel.diagnose import bench_text, doctor, doctor_text, wheels
from attnsel.integrations.comfyui import install
from attnsel.routing.launch import command, settings
from attnsel.routing.launch.log import say
from attnsel.routing.launch.program import Program
from attnsel.routing.launch.settings import Settings
from attnsel.routing.launch.torch_import import not_loading
from attnsel.startup import begin, environment


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "--shape",
        action="append",
        default=[],
        help="BxHxSxD, BxHxSqxD:Sk, or a model such as sdxl, flux or wan-480p; may be repeated",
    )
    bench.add_argument(
        "--backend",
        action="append",
        default=[],
        help="names with commas (default: all that are available, except math and fp32)",
    )
    bench.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    bench.add_argument("--train", action="store_true", help="time the forward and the backward")
    bench.add_argument("--markdown", action="store_true", help="print a table for a bug report")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnsel", description="Attention backends for PyTorch.")
    version = installed_version("attnsel") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"attnsel {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("doctor", "show this machine and each backend's state", doctor.add_arguments),
        ("wheels", "print the install commands of the optional packages", wheels.add_arguments),
        ("bench", "measure each backend's time and error", _add_bench_arguments),
        ("comfyui", "install the ComfyUI nodes", install.add_arguments),
        ("enable", "route every Python program of this environment", settings.add_arguments),
        ("disable", "undo enable", lambda parser: None),
    ):
        own = commands.add_parser(name, help=summary)
        add_arguments(own)
        own.add_argument("--json", action="store_true", help="print JSON instead of text")
    run = commands.add_parser(
        "run", help="run any script or command with all its attention routed", allow_abbrev=False
    )
    settings.add_arguments(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="the target is a module")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script or the command, then its arguments"
    )
    return parser


def _require_torch() -> None:
    try:
        importlib.import_module("torch")
    except Exception as error:
        raise not_loading(error) from error


def _launch(options: argparse.Namespace) -> int:
    """The program's own exit code and errors pass through."""
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    try:
        if not words:
            raise UsageError("Name a script or a command, as in `attnsel run train.py`.")
        chosen = Settings.of(options, run=secrets.token_hex(4))
        begin.pass_on(chosen)
        if not options.is_module and (found := command.find_command(words[0])):
            chosen.require_known_values()
            say(
                f"attnsel: Python programs under {words[0]} will run attention on {chosen.backend}."
            )
            return command.become(found, words[1:])
        program = Program(words[0], options.is_module, words[1:])
        program.find()
        begin.session_of(chosen, is_named=True).open()
    except AttnselError as error:
        print(f"attnsel: {error}", file=sys.stderr)
        return 2
    program.run()
    return 0


def _answer(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    if options.command == "doctor":
        result = doctor.run(options) | {"enabled": environment.enabled()}
        return result, doctor_text.render(result)
    if options.command == "wheels":
        result = wheels.run(options)
        return result, wheels.render(result)
    if options.command == "comfyui":
        result = install.run(options)
        return result, install.render(result)
    if options.command in ("enable", "disable"):
        chosen = Settings.of(options) if options.command == "enable" else None
        if chosen is not None:
            chosen.require_known_values()
        result = environment.change(chosen)
        return result, environment.render(result)
    if options.json and options.markdown:
        raise UsageError("Pass either --json or --markdown.")
    _require_torch()
    from attnsel.diagnose import bench

    result = bench.run(options.shape, options.backend, options.dtype, options.train)
    return result, (bench_text.markdown if options.markdown else bench_text.plain)(result)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "run":
        return _launch(options)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may not fit the console's code page
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            begin.unrouted(),
            contextlib.redirect_stdout(sys.stderr),
        ):  # packages print while they load
            result, text = _answer(options)
    except AttnselError as error:
        print(f"attnsel: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result, indent=2) if options.json else text)
    return 1 if result.get("unmet") else 0
