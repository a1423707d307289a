"""The fastest attention this machine can run, in any PyTorch model, never silently wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from attnsel.core.errors import AttnselError, NonFiniteError, Rejection, UnsupportedError
from attnsel.core.limits import Limits
from attnsel.core.platform import Gpu, Package, Platform
from attnsel.core.sparse import Sparse

if TYPE_CHECKING:
    from attnsel.adapters.registry import register_backend
    from attnsel.diagnose.compare import compare
    from attnsel.diagnose.trial import trial
    from attnsel.integrations.api import report, reset_backend, set_backend, use_backend
    from attnsel.integrations.provided.modules import provide
    from attnsel.planning.check import backends, check
    from attnsel.routing.functional import attention, varlen_attention

__all__ = [
    "AttnselError",
    "Gpu",
    "Limits",
    "NonFiniteError",
    "Package",
    "Platform",
    "Rejection",
    "Sparse",
    "UnsupportedError",
    "attention",
    "backends",
    "check",
    "compare",
    "provide",
    "register_backend",
    "report",
    "reset_backend",
    "set_backend",
    "trial",
    "use_backend",
    "varlen_attention",
]

# Imported on first use, so that the commands start where torch itself is broken.
_NEEDS_TORCH = {
    "attention": "routing.functional",
    "backends": "planning.check",
    "check": "planning.check",
    "compare": "diagnose.compare",
    "provide": "integrations.provided.modules",
    "register_backend": "adapters.registry",
    "report": "integrations.api",
    "reset_backend": "integrations.api",
    "set_backend": "integrations.api",
    "trial": "diagnose.trial",
    "use_backend": "integrations.api",
    "varlen_attention": "routing.functional",
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'attnsel' has no attribute {name!r}")
    importlib.import_module("torch")  # under `attnsel run`, this imports the modules below itself
    value = globals()[name] = getattr(
        importlib.import_module(f"attnsel.{_NEEDS_TORCH[name]}"), name
    )
    return value


def __dir__() -> list[str]:
    return list(__all__)
