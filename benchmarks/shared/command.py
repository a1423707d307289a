"""A command prints the tables that are named, each of which is a module of its package."""

from __future__ import annotations

import argparse
import gc
import importlib
from collections.abc import Sequence
from pathlib import Path

from benchmarks.shared import peers


def parser_for(description: str | None, tables: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="also draw the docs' charts")
    return parser


def print_tables(package: str, options: argparse.Namespace) -> None:
    print(peers.versions(), flush=True)
    for name in options.tables:
        module = importlib.import_module(f"benchmarks.{package}.{name.replace('-', '_')}")
        for text in module.tables(options):
            print(text, flush=True)
            gc.collect()
