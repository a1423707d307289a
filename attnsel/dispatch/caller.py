"""Who makes a call: a layer, or `attnsel.attention`."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import nn

from attnsel.core.request import Request
from attnsel.core.respelling import PYTHON, Respelling
from attnsel.dispatch.report import Record


class Caller:
    is_routed_from_the_start = True
    """If not, a recompute may come whose forward ran before the backend was set."""
    respelling: Respelling = PYTHON
    """For where the user chose the backend."""
    progress: Callable[[], float | None] | None = None
    """The share of the denoising run that is done, if its pipeline or sampler can tell."""

    def __init__(self, name: str = "this call", module: nn.Module | None = None) -> None:
        self.name = name
        self.module = (lambda: None) if module is None else weakref.ref(module)
        self.record = Record()
        self.awaited: weakref.WeakSet[object] = weakref.WeakSet()
        """The checkpoints that have yet to run this layer again."""
        self.observer: Callable[[Request, bool], None] | None = None
        """`compare` gets each call, and whether it is part of training."""


NO_LAYER = Caller()
