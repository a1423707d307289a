"""What the backend node offers, and what it refuses before a sampler starts."""

from __future__ import annotations

import os
import re
from dataclasses import replace

import torch

from attnsel.adapters.registry import parse_names
from attnsel.core import names, rule_text
from attnsel.core.errors import AttnselError, UsageError, unsupported
from attnsel.core.respelling import NODE, respelled
from attnsel.planning.check import backends, check, declared_spec, exact_alternatives
from attnsel.planning.rules import parse_rules

Names = tuple[str, ...]


def menu() -> list[str]:
    found = ["auto", "fast", *(each.name for each in backends() if each.available)]
    return found + ([] if check("sparse") or "sparse" in found else ["sparse"])


def for_the_node(error: AttnselError) -> str:
    """An unknown name is answered with the menu, and not with every name that exists."""
    return re.sub("Choose from .*", lambda _: f"Choose from {', '.join(menu())}.", str(error))


def _require_fit(chosen: Names, dtype: torch.dtype | None, what: str, fix: str) -> None:
    if rejections := check(chosen, dtype=dtype):
        fixed = (
            replace(each, fix=fix if each.subject == "dtype" else respelled(each.fix, NODE))
            for each in rejections
        )
        raise unsupported(fixed, what, exact_alternatives(declared_spec(dtype, None, None, False)))


def parse(backend: str, rules: str, dtype: torch.dtype | None) -> tuple[Names, dict[str, Names]]:
    try:
        chosen, by_layer = parse_names(backend), parse_rules(rules, " in the node's rules")
    except UsageError as error:
        raise UsageError(for_the_node(error)) from None
    or_dtype = "or run the model in bfloat16 or float16."
    # A variable overrides the node. The rule * leaves no layer to the backend.
    if names.is_blank(os.environ.get(names.VARIABLE, "")) and "*" not in by_layer:
        _require_fit(chosen, dtype, "this model", f"Choose auto, {or_dtype}")
    if names.is_blank(os.environ.get(rule_text.VARIABLE, "")):
        for pattern, each in by_layer.items():
            fix = f"Change the rule to {pattern}=auto, {or_dtype}"
            _require_fit(each, dtype, f"the layers of the rule {pattern}={','.join(each)}", fix)
    return chosen, by_layer
