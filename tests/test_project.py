"""Promises that the docs make about the project itself."""

import re

from support import ROOT

import attnsel
from attnsel.adapters import registry
from attnsel.core.names import ALIASES, AUTOMATIC


def test_torchs_private_names_are_used_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\baten\._|\b(private|required)\(\"")
    users = {
        p.parent.name for p in (ROOT / "attnsel").rglob("*.py") if private.search(p.read_text())
    }
    assert users == {"compat"}


def test_the_docs_cover_every_backend_alias_and_public_name():
    backends, api = (
        (ROOT / "docs" / page).read_text("utf-8") for page in ("backends.md", "api.md")
    )
    assert set(ALIASES) == {*AUTOMATIC, *(backend.name for backend in registry.BUILT_IN)}
    names = [name for each in registry.BUILT_IN for name in (each.name, *ALIASES[each.name])]
    assert [name for name in names if f"`{name}`" not in backends] == []
    assert [name for name in attnsel.__all__ if not re.search(rf"\b{name}\b", api)] == []
