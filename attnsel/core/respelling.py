"""Fixes are written for Python code. This rewrites them for the other places that take options."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from attnsel.core import names

Respelling = Mapping[str, str]
"""Patterns, and what replaces them."""

FALLBACK = r'\["([\w.-]+)", "sdpa"\]'
DECLARE_PADDING = r', or declare mask="padding" if only padding comes'
RULE = r'rules=\{"(.+)": "fp32"\}'
RETRY = r'on_nonfinite="retry"'
PROVIDE = r'Call attnsel.provide\("(\w+)"\) before its code is imported'

PYTHON: Respelling = {}
COMMAND_LINE: Respelling = {
    FALLBACK: r"--backend \1,sdpa",
    DECLARE_PADDING: "",
    f"Pass (?={RETRY}|{RULE})": "Set ",
    RETRY: "ATTNSEL_ON_NONFINITE=retry",
    RULE: r'ATTNSEL_RULES="\1=fp32"',
    PROVIDE: r"Pass --provide \1",
}
NODE: Respelling = {
    FALLBACK: r"the rule *=\1,auto",
    DECLARE_PADDING: "",
    f"Pass (?={RETRY}|{RULE})": "On the node, set ",
    RETRY: "on_nonfinite to retry",
    RULE: r"the rule \1=fp32",
    r"Run under torch\.autocast.*": "Choose auto for this layer, or run the model in bfloat16.",
    "Switch it to its SDPA.*": "That is expected where another node takes the call.",
}


def respelled(fix: str, respelling: Respelling) -> str:
    if not names.is_blank(os.environ.get(names.VARIABLE, "")):  # it overrides every other place
        fix = re.sub(FALLBACK, rf"{names.VARIABLE}=\1,sdpa", fix)
    for pattern, replacement in respelling.items():
        fix = re.sub(pattern, replacement, fix)
    return fix
