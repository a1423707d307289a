"""What the user asked for, after the environment has had its say."""

from __future__ import annotations

import enum
import functools
import logging
import os
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from attnsel.adapters import int8, kitchen, registry, sdpa_flash
from attnsel.core import budget, keeping
from attnsel.core.backend import Backend, usual_budget
from attnsel.core.errors import UsageError
from attnsel.core.keeping import KeepOutputs
from attnsel.core.names import AUTOMATIC, VARIABLE, is_blank
from attnsel.core.platform import Platform
from attnsel.core.sparse import Sparse, options_in
from attnsel.core.spec import CallSpec
from attnsel.planning.candidates import is_switched_on

BackendChoice = str | enum.Enum | Sparse | Sequence[str | enum.Enum | Sparse]
MaskPromise = bool | Literal["padding"] | None
OnNonFinite = Literal["retry", "raise"] | None

MEASURE_VARIABLE = "ATTNSEL_MEASURE"
_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True)
_SWITCH |= dict.fromkeys(("0", "off", "false", "no"), False)
NONFINITE_VARIABLE = "ATTNSEL_ON_NONFINITE"
_REACTIONS: dict[str, OnNonFinite] = {"retry": "retry", "raise": "raise", "none": None, "off": None}
_LONG = 2048  # queries and keys that repay quantising them
_T = TypeVar("_T")
_logger = logging.getLogger("attnsel")


def _accepts_torch(name: str) -> bool:
    return name == "sdpa" or name in AUTOMATIC


@dataclass(frozen=True, eq=False, slots=True)
class Policy:
    """Made by `policy_of` alone, so that equal policies are one object, which hashes quickly."""

    names: tuple[str, ...]
    mask: MaskPromise
    on_nonfinite: OnNonFinite
    training: bool
    """No call is lossy while gradients are enabled."""
    measure: bool
    """`auto` and `fast` time their candidates instead of following a fixed order."""
    sparse: Sparse | None
    """Without its progress function, which may hold a whole pipeline. The layer keeps that."""
    max_error: float | None
    """None leaves each backend its own."""
    keep_outputs: KeepOutputs

    def changed(self, **fields: Any) -> Policy:
        return policy_of(**{name: getattr(self, name) for name in self.__slots__} | fields)

    @property
    def automatic(self) -> bool:
        return all(name in AUTOMATIC for name in self.names)

    @property
    def may_be_lossy(self) -> bool:
        others = (name for name in self.names if name != "auto")
        return any(name in AUTOMATIC or not registry.backend_named(name).exact for name in others)

    @property
    def accepts_torch(self) -> bool:
        return any(map(_accepts_torch, self.names))

    @property
    def starts_with_torch(self) -> bool:
        return _accepts_torch(self.names[0])

    @property
    def returns_lse(self) -> bool:
        named = (registry.backend_named(n) for n in self.names if n not in AUTOMATIC)
        return all(backend.returns_lse for backend in named)

    @property
    def falls_through(self) -> bool:
        return len(self.names) > 1 or self.names[0] in AUTOMATIC


_interned = functools.cache(Policy)


def policy_of(
    names: tuple[str, ...],
    mask: MaskPromise = None,
    on_nonfinite: OnNonFinite = None,
    training: bool = False,
    measure: bool = True,
    sparse: Sparse | None = None,
    max_error: float | None = None,
    keep_outputs: KeepOutputs = False,
) -> Policy:
    sparse = sparse and replace(sparse, progress=None)
    return _interned(names, mask, on_nonfinite, training, measure, sparse, max_error, keep_outputs)


@functools.cache
def announce(variable: str, value: str, option: str) -> None:
    _logger.warning("attnsel: %s=%s replaces the program's %s.", variable, value, option)


@functools.cache
def _override(text: str) -> tuple[str, ...]:
    names = registry.parse_names(text, f" in {VARIABLE}")
    announce(VARIABLE, ",".join(names), "backend")
    return names


def requested_names(choice: BackendChoice) -> tuple[str, ...]:
    names = registry.parse_names(choice)  # a typo is an error even while it is overridden
    text = os.environ.get(VARIABLE, "")
    return names if is_blank(text) else _override(text)


def require_no_override(user: str) -> None:
    if not is_blank(os.environ.get(VARIABLE, "")):
        raise UsageError(f"{VARIABLE} would replace every backend of {user}. Unset it.")


def _setting(variable: str, meanings: dict[str, _T], default: _T, choices: str) -> _T:
    text = os.environ.get(variable, "")
    setting = text.strip(string.whitespace + "\"'").lower()
    if setting and setting not in meanings:
        raise UsageError(f"{variable} is {text!r}; set it to {choices}.")
    return meanings.get(setting, default)


def _requested_reaction(on_nonfinite: OnNonFinite) -> OnNonFinite:
    if on_nonfinite not in (None, "retry", "raise"):
        raise UsageError(f"on_nonfinite is {on_nonfinite!r}; pass 'retry', 'raise' or None.")
    reaction = _setting(NONFINITE_VARIABLE, _REACTIONS, on_nonfinite, "retry, raise or none")
    if reaction != on_nonfinite:
        announce(NONFINITE_VARIABLE, reaction or "none", "on_nonfinite")
    return reaction


def _requested_max_error(given: object) -> float | None:
    max_error = budget.valid_max_error(given)
    override = budget.parse_max_error(os.environ.get(budget.VARIABLE, ""), budget.VARIABLE)
    if override is not None:
        announce(budget.VARIABLE, f"{override:g}", "max_error")
    return override or max_error


def _requested_keeping(given: object) -> KeepOutputs:
    where, variable = keeping.parse_keep_outputs(given), keeping.VARIABLE
    override = keeping.parse_keep_outputs(os.environ.get(variable, ""), f" in {variable}")
    if override is None:
        return "auto" if where is None else where
    announce(variable, str(override), "keep_outputs")
    return override


def with_names(policy: Policy, names: tuple[str, ...], sparse: Sparse | None = None) -> Policy:
    """The bare name sparse takes the policy's budget, and a `Sparse` keeps its own."""
    if sparse is None and "sparse" in names:
        sparse = Sparse(min(policy.max_error, 1.0)) if policy.max_error else Sparse()
    sparse = sparse if "sparse" in names else None
    if names[-1] == "sparse":
        names = (*names, "fast")
    measure = _setting(MEASURE_VARIABLE, _SWITCH, True, "0 or 1")
    return policy.changed(names=names, measure=measure, sparse=sparse)


def requested_policy(
    choice: BackendChoice,
    mask: MaskPromise = None,
    on_nonfinite: OnNonFinite = None,
    training: bool = False,
    max_error: float | None = None,
    keep_outputs: KeepOutputs = "auto",
) -> Policy:
    reaction, max_error = _requested_reaction(on_nonfinite), _requested_max_error(max_error)
    where = _requested_keeping(keep_outputs)
    options = policy_of((), mask, reaction, training, max_error=max_error, keep_outputs=where)
    return with_names(options, requested_names(choice), options_in(choice))


def with_max_error(policy: Policy | None, max_error: float | None) -> Policy | None:
    """A layer's policy, for a call that may name a budget of its own."""
    if policy is None or max_error is None:
        return policy
    return policy.changed(max_error=_requested_max_error(max_error))


def _automatic_order(name: str, platform: Platform, spec: CallSpec) -> list[Backend]:
    is_long = bool(spec.shapes) and min(spec.queries, spec.keys) >= _LONG
    is_lossy = name != "auto" and is_long and platform.gpus
    lossy, names = [*int8.fastest_first(platform), kitchen.BACKEND] if is_lossy else [], []
    if not sdpa_flash.is_built_in(platform):
        # Such a torch, as on Windows, would settle for its slowest fused kernel.
        names = ["flash", "cudnn"] if spec.mask_kind == "none" else ["cudnn"]
    backends = [*lossy, *map(registry.backend_named, [*names, "sdpa"])]
    return [
        each
        for each in backends
        if is_switched_on(each, spec) and each.usual_error(platform) <= usual_budget(spec)
    ]


def fixed_order(name: str, platform: Platform, spec: CallSpec) -> list[Backend]:
    """The backends that a name stands for, when nothing is measured."""
    if name in AUTOMATIC:
        return _automatic_order(name, platform, spec)
    return [registry.backend_named(name)]
