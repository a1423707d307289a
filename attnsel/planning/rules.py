"""Per-layer rules: a glob over layer names, and the backend for the layers that it matches."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from attnsel.adapters import registry
from attnsel.core import rule_text
from attnsel.core.errors import UsageError, nearest
from attnsel.core.names import is_blank
from attnsel.core.sparse import Sparse, options_in
from attnsel.core.text import family
from attnsel.planning.policy import BackendChoice, announce

Rules = Mapping[str, BackendChoice] | None
VARIABLE = rule_text.VARIABLE


def _loosely(text: str) -> str:
    return text.lower().replace("-", "_")


class Rule(NamedTuple):
    pattern: str
    names: tuple[str, ...]
    from_variable: bool = False
    sparse: Sparse | None = None

    def matches(self, *spellings: str) -> bool:
        """A layer of a pipeline has two names: with its component, and without."""
        spell = _loosely if self.from_variable else str
        pattern = spell(self.pattern)
        return any(name == pattern or fnmatchcase(name, pattern) for name in map(spell, spellings))

    def unmatched(self, layers: Iterable[str]) -> UsageError:
        families = list(dict.fromkeys(map(family, layers)))
        guess = nearest(self.pattern, families)
        origin = f" in {VARIABLE}" if self.from_variable else ""
        hint = f" Did you mean {guess!r}?" if guess else ""
        return UsageError(
            f"The rule {self.pattern!r}{origin} matches no attention layer.{hint} "
            f"The layers are {', '.join(families[:8])}{', ...' if families[8:] else '.'}"
        )


def parse_rules(text: str, origin: str) -> dict[str, tuple[str, ...]]:
    rules = rule_text.split(text, origin)
    return {pattern: registry.parse_names(backend, origin) for pattern, backend in rules.items()}


@functools.cache
def _from_variable(text: str) -> tuple[Rule, ...]:
    parsed = parse_rules(text, f" in {VARIABLE}")
    rules = [Rule(pattern, names, True) for pattern, names in parsed.items()]
    announce(VARIABLE, ";".join(f"{r.pattern}={','.join(r.names)}" for r in rules), "rules")
    return tuple(rules)


def requested_rules(rules: Rules) -> tuple[Rule, ...]:
    if not isinstance(rules, Mapping | None) or not all(isinstance(p, str) for p in rules or ()):
        raise UsageError(f"rules is {rules!r}; pass a dict such as {{'*.attn2': 'sdpa'}}.")
    parsed = tuple(
        Rule(
            pattern,
            registry.parse_names(choice, f" in the rule {pattern!r}"),
            sparse=options_in(choice),
        )
        for pattern, choice in (rules or {}).items()
    )
    text = os.environ.get(VARIABLE, "")
    return parsed if is_blank(text) else _from_variable(text)
