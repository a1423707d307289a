"""Names and tables as plain ASCII text, which any console and any log can show."""

from __future__ import annotations

import io
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence

_LEAST_COLUMN = 12


def _width() -> int:
    return max(60, shutil.get_terminal_size().columns - 1)  # a full line wraps twice on Windows


def family(layer_name: str) -> str:
    """blocks.*.attn for blocks.7.attn."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", layer_name)


def paragraph(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, _width(), subsequent_indent=" " * indent, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rule_under_heading = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
    grid = Table(box=rule_under_heading, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    cells = [list(map(str, row)) for row in rows]
    # The first column holds names, which users copy, so a table grows rather than break one.
    first = max(len(each[0]) for each in (headings, *cells))
    width = max(_width(), first + _LEAST_COLUMN * (len(headings) - 1))
    for index, heading in enumerate(headings):
        grid.add_column(Text(heading), overflow="fold", no_wrap=index == 0)
    for row in cells:
        grid.add_row(*map(Text, row))  # Text, so that nothing is read as markup
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
