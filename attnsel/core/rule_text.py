"""Rules as users type them, in a variable or a node. Needs no torch."""

from __future__ import annotations

import re

from attnsel.core.errors import UsageError

VARIABLE = "ATTNSEL_RULES"
# A comma also parts the backends of a list, so it ends a rule only before another glob=.
_BETWEEN_RULES = re.compile(r"[;\n]|,(?=[^,;\n]*=)")


def split(text: str, origin: str) -> dict[str, str]:
    """Each glob's backend, from glob=backend. A comment runs from # to the end of its line."""
    rules: dict[str, str] = {}
    bare = re.sub(r"""#.*|["']|[^\S\n]""", "", text)
    for part in filter(None, (each.strip(",") for each in _BETWEEN_RULES.split(bare))):
        pattern, _, backend = part.rpartition("=")
        if not pattern:
            raise UsageError(
                f"{part!r}{origin} is not a rule. Write layers=backend, such as *attn*=sdpa. "
                "The report shows the layers' names."
            )
        rules.setdefault(pattern, backend)
    return rules
