"""Write wheels_index.md and the tables of backends and known faults, from their data."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from attnsel.adapters import registry
from attnsel.adapters.known_faults import KNOWN_FAULTS
from attnsel.core.advice import catalogue, installs, matching
from attnsel.core.advice.target import OS_NAMES, Target
from attnsel.core.backend import Backend
from attnsel.core.names import ALIASES, STORED_NAMES
from attnsel.core.platform import Gpu, Package, Platform, sm
from attnsel.core.spec import HALF, CallSpec, dtype_name

ROOT = Path(__file__).parent.parent
_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_TORCHES_SHOWN = 6
_RTX_4090 = Platform(
    accelerator="cuda",
    gpus=(Gpu("RTX 4090", (8, 9)),),
    cudnn=(9, 19),
    packages=(Package("sageattention", "2.2.0"),),
)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _links(package: str, target: Target) -> str:
    """One link for each Python, or one for all where a wheel serves several."""
    pythons = defaultdict(list)
    for python in _PYTHONS:
        if wheel := matching.best_wheel(package, replace(target, python=python)):
            pythons[wheel].append(python)
    return " ".join(
        f"[{each[0]}{f'-{each[-1]}' if each[1:] else ''}]({wheel.url})"
        + ("" if wheel.publisher == catalogue.OFFICIAL else "†")
        for wheel, each in pythons.items()
    )


def _wheel_table(system: str) -> str:
    wheels = catalogue.shipped().wheels
    releases = {built.release[:2]: built for built in sorted(map(matching.built_for, wheels))}
    packages = [p for p in installs.PACKAGES[:3] if system == "windows" or "flash" in p]
    rows = []
    for built in sorted(releases.values(), reverse=True)[:_TORCHES_SHOWN]:
        torch = Version(f"{built.major}.{built.minor}.{built.micro}")
        for cuda in ("13.0", "12.8"):
            cells = [_links(package, Target(system, "", torch, cuda)) for package in packages]
            rows += [[str(torch), cuda, *cells]] if cells[0] else []
    return f"## {OS_NAMES[system]}\n\n" + _table(["torch", "CUDA", *packages], rows)


def wheels_index() -> str:
    companions = []
    for minor in sorted(installs.TRITON, reverse=True):
        pinned = [
            f"{v} (torch {t})" for t, v in installs.XFORMERS.items() if t.startswith(f"2.{minor}.")
        ]
        triton = installs.TRITON[minor]
        linux_only = " (Linux only)" if triton > installs.NEWEST_TRITON_WINDOWS else ""
        xformers = ", ".join(pinned) or installs.LATER_XFORMERS
        companions.append([f"2.{minor}", f"3.{triton}{linux_only}", xformers])
    return "\n".join(
        [
            "# Prebuilt wheels\n",
            "`attnsel wheels` prints the install command for your machine, from "
            f"{len(catalogue.shipped().wheels):,} listed wheels.\n"
            "This page has the common x86-64 cases. Each link is named by its Python versions.\n",
            f"{installs.provenance()}\n"
            "† marks a third-party build. `cudnn` needs no install, and ours only Triton.\n",
            _wheel_table("windows"),
            _wheel_table("linux"),
            "## Triton and xformers\n",
            "On Windows, Triton is published as `triton-windows`. "
            "Install xformers with `--no-deps`.\n",
            _table(["torch", "Triton", "xformers"], companions),
            "`scripts/generate_docs.py` writes this page.\n",
        ]
    )


def _backend_row(backend: Backend) -> list[str]:
    limits = backend.limits(_RTX_4090, CallSpec())
    oldest, newest = limits.min_capability, limits.max_capability
    last = "+" if not newest else f" to {sm(newest)}" * (newest != oldest)
    cards = sm(oldest) + last if oldest else "NVIDIA"
    names = {"cuda": cards, "rocm": "ROCm", "cpu": "CPU"}
    dtypes = [dtype_name(dtype) for dtype in limits.dtypes or ["any"]]
    has_backward = limits.backward and (backend.exact or backend.trains_lossily)
    features = (limits.dense_mask, has_backward, limits.dropout)
    return [
        f"`{backend.name}`",
        backend.label + ("" if backend.exact else "; lossy"),
        ", ".join(names[device] for device in limits.devices) if limits.devices else "any",
        ", ".join(dtypes).replace(", ".join(HALF), "half"),
        str(limits.max_head_dim) if 0 < (limits.max_head_dim or 0) < 4096 else "any",
        *("yes" if feature else "no" for feature in features),
    ]


def _with_tables(name: str, tables: dict[str, str]) -> str:
    """A page of the docs, with each table that starts with a key replaced by its value."""
    page = (ROOT / "docs" / name).read_text("utf-8")
    for start, text in tables.items():
        (old,) = re.findall(rf"^{re.escape(start)}.*\n(?:\|.*\n)*", page, re.MULTILINE)
        page = page.replace(old, text)
    return page


def backends_page() -> str:
    headings = [
        "Name",
        "What it is",
        "Devices",
        "dtypes",
        "Head dim",
        "Masks",
        "Backward",
        "Dropout",
    ]
    aliases = (
        [f"`{each.name}`", ", ".join(f"`{alias}`" for alias in names)]
        for each in registry.BUILT_IN
        if (names := (*ALIASES[each.name], *STORED_NAMES.get(each.name, ())))
    )
    tables = {
        "| Name | What it is": _table(headings, map(_backend_row, registry.BUILT_IN)),
        "| Name | Also accepted": _table(["Name", "Also accepted"], aliases),
    }
    return _with_tables("backends.md", tables)


def known_faults_page() -> str:
    headings = ["Kernel", "Versions", "Calls", "Without attnsel", "With attnsel", "Source"]
    rows = (
        [
            ", ".join(f"`{tag.split()[0]}`" for tag in fault.kernels),
            fault.versions,
            fault.calls,
            fault.effect,
            f"**Refused.** {fault.remedy}" if fault.refusal else fault.remedy,
            re.sub(r"([\w/-]+)#(\d+)", r"[\g<0>](https://github.com/\1/issues/\2)", fault.source),
        ]
        for fault in KNOWN_FAULTS
    )
    return _with_tables("known-faults.md", {"| Kernel |": _table(headings, rows)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is stale")
    check = parser.parse_args().check
    pages = {
        "wheels_index.md": wheels_index(),
        "docs/backends.md": backends_page(),
        "docs/known-faults.md": known_faults_page(),
    }
    for name, text in pages.items():
        if not check:
            (ROOT / name).write_text(text, "utf-8", newline="\n")
        elif (ROOT / name).read_text("utf-8") != text:
            raise SystemExit(f"{name} is stale. Run scripts/generate_docs.py.")


if __name__ == "__main__":
    main()
