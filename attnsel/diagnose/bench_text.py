"""`bench`'s results in words, as plain text and as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from attnsel.core.errors import listed
from attnsel.core.text import paragraph, table

Row = dict[str, Any]
_HEADINGS = ("Shape", "Backend", "ms", "Speed", "Error")
_WORTH_CHANGING = 1.05  # timings vary by a few percent


def _at_one_shape(rows: list[Row]) -> str:
    """Against sdpa, which is what runs without attnsel."""
    fastest = sorted(rows, key=lambda row: row["ms"])
    usual = next((row for row in rows if row["backend"] == "sdpa"), fastest[-1])
    best, exact = fastest[0], next((row for row in fastest if row["exact"]), usual)
    start, name = f"At {best['shape']},", usual["backend"]
    if len(rows) == 1:
        return f"{start} there is nothing to compare {name} with."
    if usual["ms"] < _WORTH_CHANGING * best["ms"]:
        return f"{start} nothing is clearly faster than {name}."
    gain = usual["ms"] / best["ms"]
    text = f"{start} {best['backend']} is fastest, {gain:.2f} times as fast as {name}."
    if best["exact"]:
        return text
    if usual["ms"] < _WORTH_CHANGING * exact["ms"]:
        return f"{text} It is lossy."
    gain = usual["ms"] / exact["ms"]
    return f"{text} It is lossy; the exact {exact['backend']} is {gain:.2f} times as fast."


def verdict(rows: list[Row], train: bool) -> str:
    sound = [row for row in rows if "ms" in row and not row["wrong"]]
    shapes = dict.fromkeys(row["shape"] for row in sound)
    parts = [_at_one_shape([row for row in sound if row["shape"] == shape]) for shape in shapes]
    if wrong := dict.fromkeys(row["backend"] for row in rows if row.get("wrong")):
        parts.append(f"Do not use {listed(wrong, 'or')}: the results are wrong.")
    if not sound:
        return " ".join([*parts, "No backend could be timed. `attnsel doctor` shows what works."])
    name = "auto" if all(row["exact"] for row in sound) else "fast_train" if train else "fast"
    return " ".join([*parts, f'In a model, "{name}" measures and chooses for you.'])


def _title(result: dict[str, Any]) -> str:
    work = "forward and backward" if result["training"] else "whole calls"
    return f"{result['device']}, torch {result['torch']}, {result['dtype']}, {work}"


def _timed(result: dict[str, Any]) -> Iterator[list[str]]:
    for row in result["results"]:
        if "ms" in row:
            speed = f"{row['speedup']:.2f}x {row['baseline']}"
            error = f"{row['error']:.4f}" + " WRONG" * row["wrong"]
            yield [row["shape"], row["backend"], f"{row['ms']:.3f}", speed, error]


def _skipped(result: dict[str, Any]) -> list[str]:
    rows = (row for row in result["results"] if "skipped" in row)
    return [f"Skipped {row['backend']} at {row['shape']}: {row['skipped']}" for row in rows]


def plain(result: dict[str, Any]) -> str:
    timings = "\n".join([table(_HEADINGS, _timed(result)), *_skipped(result)])
    return "\n\n".join([_title(result), timings, paragraph(f"Verdict: {result['verdict']}")])


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing in Markdown, and names are full of them."""
    special = r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def markdown(result: dict[str, Any]) -> str:
    kernels = (row["kernel"] for row in result["results"] if "ms" in row)
    rows = [[*cells, kernel] for cells, kernel in zip(_timed(result), kernels, strict=True)]
    lines = [[*_HEADINGS, "Kernel"], ["---", "---", "---:", "---:", "---:", "---"], *rows]
    versions = ", ".join(f"{name} {value}" for name, value in result["environment"].items())
    parts = [
        f"**{_escaped(_title(result))}**",
        _escaped(versions),
        "\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines),
        "\n".join(f"- {_escaped(line)}" for line in _skipped(result)),
        _escaped(f"Verdict: {result['verdict']}"),
    ]
    return "\n\n".join(filter(None, parts))
